//! Transfers that leave the host free to queue more work.

use vaddr::{HostBuffer, Result, Stream, Transfer, VPtr};

/// A host buffer that is used for one transfer after another. Each waits for the last.
#[derive(Default)]
pub struct Staging {
    idle: Option<HostBuffer<f32>>,
    busy: Option<Transfer<f32>>,
}

impl Staging {
    pub fn write(&mut self, stream: &Stream, to: VPtr<f32>, values: &[f32]) -> Result<()> {
        let mut buffer = self.take(stream, values.len())?;
        buffer.copy_from_slice(values);
        self.busy = Some(stream.write_async(to, buffer)?);
        Ok(())
    }

    pub fn read(&mut self, stream: &Stream, from: VPtr<f32>, len: usize) -> Result<()> {
        self.busy = Some(stream.read_async(self.take(stream, len)?, from)?);
        Ok(())
    }

    /// Waits for the last transfer, and returns its values.
    pub fn values(&mut self) -> Result<&[f32]> {
        if let Some(transfer) = self.busy.take() {
            self.idle = Some(transfer.wait()?);
        }
        Ok(self.idle.as_deref().unwrap_or_default())
    }

    fn take(&mut self, stream: &Stream, len: usize) -> Result<HostBuffer<f32>> {
        self.values()?;
        self.idle
            .take()
            .filter(|buffer| buffer.len() == len)
            .map_or_else(|| stream.device().host_buffer(len), Ok)
    }
}
