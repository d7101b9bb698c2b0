//! A net's results, as Caffe prints them.

use std::fmt;

/// One element of a blob that no layer reads. It prints as Caffe does: `loss = 0.5 (* 2 = 1 loss)`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Output {
    /// The blob's name.
    pub name: String,
    /// The element.
    pub value: f32,
    /// The element's factor in the loss.
    pub loss_weight: f32,
}

/// The means over the batches of a test.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Tested {
    /// The weighted sum of the losses.
    pub loss: f32,
    /// As [`Net::outputs`](crate::Net::outputs).
    pub outputs: Vec<Output>,
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, value, loss_weight } = self;
        write!(f, "{name} = {}", Short(*value))?;
        if *loss_weight != 0.0 {
            write!(f, " (* {} = {} loss)", Short(*loss_weight), Short(loss_weight * value))?;
        }
        Ok(())
    }
}

/// Prints as C's `%g`, the format that users' scripts parse.
pub struct Short(pub f32);

impl fmt::Display for Short {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn trimmed(digits: &str) -> &str {
            if digits.contains('.') {
                digits.trim_end_matches('0').trim_end_matches('.')
            } else {
                digits
            }
        }
        let scientific = format!("{:.5e}", self.0);
        let Some((digits, exponent)) = scientific.split_once('e') else {
            return f.write_str(&scientific.to_lowercase());
        };
        match exponent.parse::<i32>().map_err(|_| fmt::Error)? {
            exponent @ -4..6 => {
                f.write_str(trimmed(&format!("{:.*}", (5 - exponent) as usize, self.0)))
            }
            exponent => write!(f, "{}e{exponent:+03}", trimmed(digits)),
        }
    }
}

#[test]
fn numbers_print_as_in_c() {
    let values =
        [0.0, 100.0, 0.009_925_651, -0.5, 1e-4, 9.9e-5, 999_999.9, f32::NAN, f32::INFINITY];
    let printed = ["0", "100", "0.00992565", "-0.5", "0.0001", "9.9e-05", "1e+06", "nan", "inf"];
    assert_eq!(values.map(|value| Short(value).to_string()), printed);
}
