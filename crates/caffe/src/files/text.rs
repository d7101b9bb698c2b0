//! Prototxt. The schema holds only what is implemented, so anything else is refused here, by name.

use std::path::Path;
use std::sync::LazyLock;

use miette::Diagnostic;
use prost::Message;
use prost_reflect::text_format::ParseError;
use prost_reflect::{DescriptorPool, DynamicMessage, MessageDescriptor, ReflectMessage};
use vaddr::{Error, Result};

use super::definition::upgraded;
use super::layer_kind::LayerKind;
use super::proto::NetParameter;
use super::{in_file, read_bytes};
use crate::{invalid, not_implemented, require};

const MAX_TEXT_BYTES: u64 = 4 << 20;

static SCHEMA: LazyLock<DescriptorPool> = LazyLock::new(|| {
    DescriptorPool::decode(&include_bytes!(concat!(env!("OUT_DIR"), "/caffe.descriptors"))[..])
        .expect("the build checked the schema")
});

/// `name` is that of `M` in the schema.
pub fn read_text<M: Message + Default>(path: &Path, name: &str) -> Result<M> {
    let bytes = read_bytes(path, MAX_TEXT_BYTES).map_err(in_file(path))?;
    // This follows a byte order mark, and lets a comment in another encoding through.
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    let text = if text.contains('\n') { text } else { text.replace('\r', "\n").into() };
    let descriptor = SCHEMA.get_message_by_name(&format!("caffe.{name}")).expect("it is there");
    match DynamicMessage::parse_text_format(descriptor.clone(), &text) {
        Ok(message) => check(&message, path)
            .and_then(|()| message.transcode_to().map_err(invalid))
            .map_err(in_file(path)),
        Err(error) => Err(explained(path, &text, &descriptor, &error)),
    }
}

/// Refuses numbers that are no value of their enum, and warns of settings for another type of layer.
fn check(message: &DynamicMessage, path: &Path) -> Result<()> {
    let text_of =
        |name| message.get_field_by_name(name).and_then(|value| value.as_str().map(str::to_owned));
    for (field, value) in message.fields() {
        if let (Some(stem), Some(kind)) = (field.name().strip_suffix("_param"), text_of("type"))
            && message.descriptor().name() == "LayerParameter"
            && LayerKind::named(&kind).is_ok()
            && stem.replace('_', "") != kind.to_lowercase()
            && !matches!(
                (stem, &*kind),
                ("transform", "Data") | ("loss" | "softmax", "SoftmaxWithLoss")
            )
        {
            let (file, layer) = (path.display(), text_of("name").unwrap_or_default());
            log::warn!(
                "{file}: layer {layer:?} ({kind}) has no use for {}, here or in Caffe",
                field.name()
            );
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

fn explained(path: &Path, text: &str, descriptor: &MessageDescriptor, error: &ParseError) -> Error {
    let label = error.labels().and_then(|mut labels| labels.next());
    let at = label.map_or(text.trim_end().len(), |label| label.offset());
    let before = text.get(..at).unwrap_or(text);
    let line = before.matches('\n').count() + 1;
    let column = before.rsplit('\n').next().unwrap_or("").chars().count() + 1;

    let mut message = error.to_string();
    if let Some((cut, _)) = message.char_indices().nth(200) {
        message.replace_range(cut.., "...");
    }
    let unknown = message.strip_prefix("field '").and_then(|rest| rest.split_once("' not found"));
    let cause = match unknown {
        _ if text.contains('\0') => invalid("this is a binary file, and prototxt is needed"),
        Some((field, _)) => {
            let place = message.rsplit("'caffe.").next().unwrap_or("").trim_end_matches('\'');
            let refusal = format!("the setting {field} of {place} is unknown, or");
            refusal_of_open_layer(before, descriptor).unwrap_or_else(|| not_implemented(refusal))
        }
        None => invalid(message.replace(char::is_control, " ")),
    };
    cause.context(format_args!("{}:{line}:{column}", path.display()))
}

/// An unknown setting mostly belongs to an unknown type of layer, which is then the thing to name.
fn refusal_of_open_layer(before: &str, descriptor: &MessageDescriptor) -> Option<Error> {
    let closed = ["}", ">", "}}", ">>"].into_iter().find_map(|end| {
        DynamicMessage::parse_text_format(descriptor.clone(), &format!("{before}{end}")).ok()
    })?;
    let net = upgraded(closed.transcode_to::<NetParameter>().ok()?).ok()?;
    let layer = net.layer.last().filter(|layer| layer.r#type.is_some())?;
    let refusal = LayerKind::named(layer.r#type()).err()?;
    Some(refusal.context(format_args!("layer {:?}", layer.name())))
}
