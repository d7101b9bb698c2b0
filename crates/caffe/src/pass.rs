//! The place of a forward pass in the data.

/// Says which data and random numbers a forward pass gets. Devices take turns along one sequence of
/// batches, so two of them see exactly the same data as one device at twice the batch size.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Pass {
    pub seed: u64,
    pub batch: u64,
    /// From this device's batch to its next.
    pub batch_step: u64,
}

impl Pass {
    pub fn next(self) -> Self {
        Self { batch: self.batch + self.batch_step, ..self }
    }
}
