//! Finding the rows that differ, from each side's hashes in order. No I/O.

use std::collections::BTreeMap;

use syncline_common::supply::verify::Kind;

/// The hashes of a row's key and of the row.
pub type Hashes = (i64, i64);

#[derive(Debug, Default, PartialEq)]
pub struct Tally {
    pub missing: u64,
    pub extra: u64,
    pub altered: u64,
    /// The keys that differ, as far as there is room for them.
    pub keys: BTreeMap<i64, Kind>,
    pub is_whole: bool,
    room: usize,
    ignores_extra: bool,
    /// The last key, with the number of its rows that only the source has, and that only the target has.
    open: (i64, u64, u64),
}

impl Tally {
    pub fn new(room: usize, ignores_extra: bool) -> Self {
        Self { room, ignores_extra, is_whole: true, ..Self::default() }
    }

    /// Takes each side's next row, and returns which of them it is done with. It ends once both are None.
    pub fn step(&mut self, source: Option<Hashes>, target: Option<Hashes>) -> [bool; 2] {
        let Some(least) = source.into_iter().chain(target).min() else {
            self.close();
            return [false; 2];
        };
        if least.0 != self.open.0 {
            self.close();
        }
        let done = [source, target].map(|side| side == Some(least));
        self.open = (least.0, self.open.1 + u64::from(!done[1]), self.open.2 + u64::from(!done[0]));
        done
    }

    fn close(&mut self) {
        let (key, there, here) = std::mem::take(&mut self.open);
        let altered = there.min(here);
        let (missing, extra) = (there - altered, if self.ignores_extra { 0 } else { here - altered });
        (self.missing, self.extra, self.altered) = (self.missing + missing, self.extra + extra, self.altered + altered);
        let kinds = [(altered, Kind::Altered), (missing, Kind::Missing), (extra, Kind::Extra)];
        if let Some((_, kind)) = kinds.into_iter().find(|(count, _)| *count > 0) {
            self.is_whole &= self.keys.len() < self.room;
            self.keys.extend(self.is_whole.then_some((key, kind)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tally(mut tally: Tally, mut sides: [&[Hashes]; 2]) -> Tally {
        while let done @ ([true, _] | [_, true]) = tally.step(sides[0].first().copied(), sides[1].first().copied()) {
            sides = [0, 1].map(|side| &sides[side][usize::from(done[side])..]);
        }
        tally
    }

    const SIDES: [&[Hashes]; 2] = [
        &[(-5, 1), (0, 9), (2, 2), (2, 2), (2, 2), (3, 3), (8, 8)],
        &[(-5, 1), (0, 4), (2, 2), (3, 3), (3, 3), (9, 9)],
    ];

    #[test]
    fn identical_rows_are_counted_and_each_difference_has_its_kind() {
        let found = tally(Tally::new(9, false), SIDES);
        assert_eq!((found.altered, found.missing, found.extra, found.is_whole), (1, 3, 2, true));
        let keys = [(0, Kind::Altered), (2, Kind::Missing), (3, Kind::Extra), (8, Kind::Missing), (9, Kind::Extra)];
        assert_eq!(found.keys, keys.into());
    }

    #[test]
    fn counts_stay_right_once_there_is_no_room_for_keys() {
        let found = tally(Tally::new(2, true), SIDES);
        assert_eq!((found.altered, found.missing, found.extra, found.is_whole, found.keys.len()), (1, 3, 0, false, 2));
    }
}
