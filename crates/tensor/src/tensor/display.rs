//! Prints tensors. Only the elements that are shown leave the device.

use std::fmt::{self, Write};

use vaddr::Result;

use super::Tensor;
use crate::element::Element;
use crate::layout::Layout;

/// A tensor with more elements than this shows only the ends of its long axes.
const MOST_IN_FULL: usize = 1000;
const EDGE: usize = 3;

enum Node {
    Number(String),
    List(Vec<Node>),
    Gap,
}

impl Node {
    fn width(&self) -> usize {
        match self {
            Self::Number(text) => text.len(),
            Self::List(nodes) => nodes.iter().map(Self::width).max().unwrap_or(0),
            Self::Gap => 0,
        }
    }

    /// `depth` axes enclose it, and it has `rank`.
    fn write(
        &self,
        f: &mut fmt::Formatter<'_>,
        width: usize,
        depth: usize,
        rank: usize,
    ) -> fmt::Result {
        let nodes = match self {
            Self::Number(text) => return write!(f, "{text:>width$}"),
            Self::Gap => return f.write_str("..."),
            Self::List(nodes) => nodes,
        };
        f.write_char('[')?;
        for (index, node) in nodes.iter().enumerate() {
            match (index, rank) {
                (0, _) => {}
                (_, 1) => f.write_str(", ")?,
                _ => write!(f, ",{}{}", "\n".repeat((rank - 1).min(2)), " ".repeat(depth + 1))?,
            }
            node.write(f, width, depth + 1, rank - 1)?;
        }
        f.write_char(']')
    }
}

impl<T: Element> Tensor<T> {
    fn fetch(&self, layout: Layout, show: &impl Fn(T) -> String) -> Result<Node> {
        let is_long = |len: usize| self.len() > MOST_IN_FULL && len > 2 * EDGE;
        if !layout.shape().iter().any(|&len| is_long(len)) {
            let elements = self.copied(layout)?.to_vec()?;
            return Ok(nest(layout.shape(), &mut elements.into_iter().map(show)));
        }
        let len = layout.shape()[0];
        let part = |index| self.fetch(layout.select(0, index)?, show);
        let nodes: Result<_> = if is_long(len) {
            (0..EDGE).map(part).chain([Ok(Node::Gap)]).chain((len - EDGE..len).map(part)).collect()
        } else {
            (0..len).map(part).collect()
        };
        nodes.map(Node::List)
    }
}

fn nest(shape: &[usize], numbers: &mut impl Iterator<Item = String>) -> Node {
    match shape.split_first() {
        Some((&len, inner)) => Node::List((0..len).map(|_| nest(inner, numbers)).collect()),
        None => Node::Number(numbers.next().expect("there is one for each index")),
    }
}

/// Nested rows in aligned columns, with the precision of the format if it has one. Formatting waits for the
/// device, and prints the error if that fails.
impl<T: Element> fmt::Display for Tensor<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_empty() {
            return write!(f, "[] of shape {:?}", self.shape());
        }
        let precision = f.precision();
        // `Debug` switches to an exponent where `Display` would print hundreds of digits.
        let show = |number: T| {
            precision.map_or_else(|| format!("{number:?}"), |digits| format!("{number:.digits$}"))
        };
        match self.fetch(self.layout, &show) {
            Ok(node) => node.write(f, node.width(), 0, self.shape().len()),
            Err(error) => {
                write!(f, "<a tensor of shape {:?} that cannot be read: {error}>", self.shape())
            }
        }
    }
}

/// Without the elements, so that it never waits.
impl<T: Element> fmt::Debug for Tensor<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor<{}>", std::any::type_name::<T>())?;
        let mut fields = f.debug_struct("");
        fields.field("shape", &self.shape()).field("strides", &self.strides());
        fields.field("device", self.context.device()).finish()
    }
}
