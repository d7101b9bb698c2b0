//! Answers the work-item functions.

use super::machine::Machine;
use crate::footprint::form::{Form, Interval};
use crate::footprint::ir::{IntType, Query};
use crate::footprint::report::Grid;
use crate::footprint::value::Trace;

/// No driver chooses a larger work-group.
const LARGEST_GROUP: i128 = 1 << 16;

const QUERIES: [Query; 8] = [
    Query::GlobalId,
    Query::LocalId,
    Query::GroupId,
    Query::GlobalSize,
    Query::LocalSize,
    Query::EnqueuedLocalSize,
    Query::Groups,
    Query::GlobalOffset,
];

impl Machine<'_> {
    /// Makes the answers before the kernel starts, so that their facts hold on every path.
    pub fn enter_grid(&mut self, grid: &Grid) {
        self.queries.push((Query::Dimensions, 0, (grid.dimensions as i128).into()));
        for dimension in 0..3 {
            let [size, offset] = [grid.global, grid.offset].map(|it| i128::from(it[dimension]));
            let part = &grid.part[dimension];
            let items = Interval::new(part.start.into(), i128::from(part.end) - 1);
            let local =
                grid.local.map(|it| it[dimension].max(1).into()).or((size == 1).then_some(1));
            let [item, local_id, group, local_size, enqueued, groups] = match local {
                Some(local) => self.stated_groups(size, items, local),
                None => self.chosen_groups(size, items),
            };
            let answers = [
                item.shifted(offset),
                local_id,
                group,
                size.into(),
                local_size,
                enqueued,
                groups,
                offset.into(),
            ];
            self.queries
                .extend(QUERIES.into_iter().zip(answers).map(|(query, it)| (query, dimension, it)));
        }
    }

    fn stated_groups(&mut self, size: i128, items: Interval, local: i128) -> [Form; 6] {
        let group = self.derived(Interval::new(items.low / local, items.high / local), &[]);
        let local_id = self.derived(Interval::new(0, local - 1), &[]);
        let item = group.scaled(local).expect("a local size has 64 bits").plus(&local_id);
        self.assume(&item, items);
        // From OpenCL 2.0 on, the last work-group may be smaller.
        let local_size = self.derived(Interval::new((size - 1) % local + 1, local), &[]);
        [item, local_id, group, local_size, local.into(), ((size - 1) / local + 1).into()]
    }

    fn chosen_groups(&mut self, size: i128, items: Interval) -> [Form; 6] {
        let item = self.derived(items, &[]);
        let mut grouped = |low, high| {
            let symbol = self.symbols.add(Interval::new(low, high), Trace::default());
            self.symbols.all[symbol as usize].shows_grouping = true;
            Form::of(symbol)
        };
        let largest = size.min(LARGEST_GROUP);
        let (local_id, group) = (grouped(0, largest - 1), grouped(0, size - 1));
        let (local_size, groups) = (grouped(1, largest), grouped(1, size));
        let enqueued = if self.program.allows_uneven_groups {
            grouped(1, LARGEST_GROUP)
        } else {
            local_size.clone()
        };
        [item, local_id, group, local_size, enqueued, groups]
    }

    fn answer(&self, query: Query, dimension: usize) -> Option<&Form> {
        let mut answers = self.queries.iter();
        answers.find(|it| (it.0, it.1) == (query, dimension)).map(|(.., form)| form)
    }

    pub fn query(&mut self, query: Query, dimension: &Form, ty: IntType) -> Form {
        let trace = self.trace_of(&[dimension]);
        let Interval { low, high } =
            if trace.is_wild { Interval::new(0, 3) } else { self.tight(dimension) };
        if self.grid.is_none() {
            return self.fresh(ty.range(), Trace::default());
        }
        let is_size = matches!(
            query,
            Query::GlobalSize | Query::LocalSize | Query::EnqueuedLocalSize | Query::Groups
        );
        let answer = |dimension: i128| {
            self.answer(query, dimension as usize).cloned().unwrap_or(i128::from(is_size).into())
        };
        match &Vec::from_iter((low.min(3)..=high.min(3)).map(answer))[..] {
            [only] => only.clone(),
            answers => {
                let range = answers.iter().map(|it| self.tight(it)).reduce(Interval::hull);
                self.derived(range.unwrap_or(ty.range()), &Vec::from_iter(answers))
            }
        }
    }

    /// The product of a work-group's size with its number, or with the count of groups. Neither depends on the size that
    /// the driver chooses, once the local id is added.
    pub fn grid_product(&self, size: &Form, other: &Form) -> Option<Form> {
        let dimension =
            (0..3).find(|&it| self.answer(Query::EnqueuedLocalSize, it) == Some(size))?;
        let answer = |query| self.answer(query, dimension);
        if answer(Query::GroupId) == Some(other) {
            let item = answer(Query::GlobalId)?.minus(answer(Query::GlobalOffset)?);
            Some(item.minus(answer(Query::LocalId)?))
        } else if answer(Query::Groups) == Some(other) && !self.program.allows_uneven_groups {
            answer(Query::GlobalSize).cloned()
        } else {
            None
        }
    }
}
