//! Prototxt. The schema holds only the implemented settings, so any other is refused here, by name.

use std::path::Path;
use std::sync::LazyLock;

use bstr::ByteSlice;
use miette::Diagnostic;
use prost::Message;
use prost_reflect::text_format::ParseError;
use prost_reflect::{DescriptorPool, DynamicMessage, MessageDescriptor, ReflectMessage};
use vaddr::{Error, Result};

use super::definition::from_v1;
use super::layer_kind::LayerKind;
use super::proto::LayerParameter;
use super::refusals::Refusals;
use super::unknown::{Scanned, scan};
use super::{in_file, read_lines};
use crate::{invalid, require};

const MAX_TEXT_BYTES: u64 = 4 << 20;

/// The stems of Caffe's blocks of settings for the layers that are not implemented.
const OTHER_BLOCKS: &str = "argmax clip dummy_data elu embed exp hdf5_data hdf5_output hinge_loss infogain_loss log memory_data mvn \
    parameter power python recurrent reduction spp swish threshold tile window_data";

/// The endings of the names of the settings that hold paths.
const PATH_SETTINGS: [&str; 6] = ["source", "_folder", "_file", "net", "_prefix", "weights"];

static SCHEMA: LazyLock<DescriptorPool> = LazyLock::new(|| {
    DescriptorPool::decode(&include_bytes!(concat!(env!("OUT_DIR"), "/caffe.descriptors"))[..])
        .expect("the build checked the schema")
});

/// Makes UTF-8 for the parser. Other bytes become escapes in a path, where they matter, and U+FFFD in comments and names.
fn with_escaped_paths(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    let mut path_quote = None;
    for piece in bytes.split_inclusive(|byte| matches!(byte, b'"' | b'\'')) {
        let (&last, before) = piece.split_last().expect("no piece is empty");
        if let Some(quote) = path_quote {
            for chunk in <[u8]>::utf8_chunks(piece) {
                text += chunk.valid();
                text += &chunk.invalid().escape_ascii().to_string();
            }
            path_quote = (last != quote).then_some(quote);
        } else {
            text += &piece.to_str_lossy();
            let setting = before.trim_ascii_end().strip_suffix(b":").unwrap_or_default();
            let is_path =
                PATH_SETTINGS.iter().any(|end| setting.trim_ascii_end().ends_with_str(end));
            path_quote = is_path.then_some(last);
        }
    }
    text
}

/// `name` is that of `M` in the schema.
pub fn read_text<M: Message + Default>(path: &Path, name: &str) -> Result<M> {
    let text = with_escaped_paths(&read_lines(path, MAX_TEXT_BYTES).map_err(in_file(path))?);
    let place = |offset: usize| {
        let before = text.get(..offset).unwrap_or(&text);
        let (line, column) = (
            before.matches('\n').count() + 1,
            before.rsplit('\n').next().unwrap_or("").chars().count() + 1,
        );
        format!("{}:{line}:{column}", path.display())
    };
    let descriptor = SCHEMA.get_message_by_name(&format!("caffe.{name}")).expect("it is there");
    let scanned = scan(&text, &descriptor);
    let parsed = DynamicMessage::parse_text_format(descriptor, &scanned.blanked);
    require!(
        parsed.is_ok() || !text.contains('\0'),
        "{}: this is a binary file, and prototxt is needed",
        path.display()
    );
    judge(&scanned, path, place)?;
    let message = parsed.map_err(|error| explained(&error, text.trim_end().len(), place))?;
    check(&message, path)
        .and_then(|()| message.transcode_to().map_err(invalid))
        .map_err(in_file(path))
}

fn warn_of_stray_block(path: &Path, layer: &str, kind: &str, block: &str) {
    log::warn!(
        "{}: layer {layer:?} ({kind}) has no use for {block}, here or in Caffe",
        path.display()
    );
}

/// Refuses the unknown settings that could matter, and then names all else that the file would be refused for too.
fn judge(scanned: &Scanned<'_>, path: &Path, place: impl Fn(usize) -> String) -> Result<()> {
    if scanned.unknown.is_empty() {
        return Ok(());
    }
    let parse = |(descriptor, span): &(MessageDescriptor, std::ops::Range<usize>)| {
        let message =
            DynamicMessage::parse_text_format(descriptor.clone(), &scanned.blanked[span.clone()])
                .ok()?;
        if descriptor.name() == "LayerParameter" {
            message.transcode_to().ok()
        } else {
            message.transcode_to().ok().map(from_v1)
        }
    };
    let (layers, mut refusals) = (
        Vec::<Option<LayerParameter>>::from_iter(scanned.layers.iter().map(parse)),
        Refusals::default(),
    );
    for unknown in &scanned.unknown {
        let is_caffes = unknown.message.name().ends_with("LayerParameter")
            && OTHER_BLOCKS
                .split(' ')
                .any(|stem| unknown.name.strip_suffix("_param") == Some(stem));
        match unknown.layer.and_then(|index| layers[index].as_ref()) {
            // The type is the thing to name, if a net uses the layer.
            Some(layer) if LayerKind::named(layer.r#type()).is_none() => {}
            Some(layer) if is_caffes => {
                warn_of_stray_block(path, layer.name(), layer.r#type(), unknown.name)
            }
            _ => {
                let what = format!(
                    "the setting {:.200} of {} is unknown, or",
                    unknown.name,
                    unknown.message.name()
                );
                refusals.add(what, || place(unknown.offset));
            }
        }
    }
    if !refusals.is_empty() {
        let file = format!("{}: ", path.display());
        layers.iter().flatten().for_each(|layer| refusals.add_layer(&file, layer));
    }
    refusals.into_result()
}

/// Refuses numbers that are no value of their enum, and warns of settings for another type of layer.
fn check(message: &DynamicMessage, path: &Path) -> Result<()> {
    let text_of =
        |name| message.get_field_by_name(name).and_then(|value| value.as_str().map(str::to_owned));
    for (field, value) in message.fields() {
        if let (Some(stem), Some(kind)) = (field.name().strip_suffix("_param"), text_of("type"))
            && message.descriptor().name() == "LayerParameter"
            && LayerKind::named(&kind).is_some()
            && stem.replace('_', "") != kind.to_lowercase()
            && !matches!(
                (stem, &*kind),
                ("transform", "Data" | "ImageData")
                    | ("loss" | "softmax", "SoftmaxWithLoss")
                    | ("loss", "SigmoidCrossEntropyLoss")
                    | ("convolution", "Deconvolution")
            )
        {
            warn_of_stray_block(path, &text_of("name").unwrap_or_default(), &kind, field.name());
        }
        for item in value.as_list().unwrap_or(std::slice::from_ref(value)) {
            if let (Some(number), Some(values)) = (item.as_enum_number(), field.kind().as_enum()) {
                require!(
                    values.get_value(number).is_some(),
                    "{number} is no value of {}",
                    field.name()
                );
            }
            item.as_message().map_or(Ok(()), |inner| check(inner, path))?;
        }
    }
    Ok(())
}

fn explained(error: &ParseError, end: usize, place: impl Fn(usize) -> String) -> Error {
    let label = error.labels().and_then(|mut labels| labels.next());
    let mut message = error.to_string().replace(char::is_control, " ");
    if let Some((cut, _)) = message.char_indices().nth(200) {
        message.replace_range(cut.., "...");
    }
    invalid(message).context(place(label.map_or(end, |label| label.offset())))
}
