use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// Adds a transaction that ends at `end`, with one row of noise for each size.
pub fn transaction(builder: &mut Builder, end: u64, sizes: &[usize]) {
    let shape: Arc<[u8]> = end.to_be_bytes().into();
    builder.push(&Record::Begin(Begin { commit: Position(end - 1), unix_micros: end as i64 })).unwrap();
    for size in sizes {
        let row: Vec<u8> = (0..*size as u64).map(|at| ((at + end).wrapping_pow(7) >> 17) as u8).collect();
        let shape = builder.shapes.place(&shape);
        builder.push(&Record::Change { shape, change: Change::Insert { new: Row(&row) } }).unwrap();
    }
    builder.push(&Record::Commit { end: Position(end) }).unwrap();
}

#[test]
fn a_flipped_bit_is_noticed_anywhere() {
    let mut builder = Builder::new(Position(1));
    transaction(&mut builder, 10, &[40]);
    builder.flush();
    let bytes = builder.take()[0].bytes().to_vec();
    assert!(Frame::parse(bytes.clone().into()).is_ok());
    for at in 0..bytes.len() {
        let mut damaged = bytes.clone();
        damaged[at] ^= 4;
        assert!(Frame::parse(damaged.into()).is_err(), "byte {at}");
    }
}

#[test]
fn an_empty_transaction_is_only_progress() {
    let mut builder = Builder::new(Position(1));
    transaction(&mut builder, 10, &[]);
    builder.flush();
    assert!(builder.take().is_empty());
    builder.flush_progress();
    let header = builder.take()[0].header;
    assert_eq!((header.after, header.through, header.unix_micros), (Position(1), Position(10), None));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 12, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn every_frame_stands_alone(work in prop::collection::vec(prop::collection::vec(0..90_000usize, 1..8), 1..8)) {
        let mut builder = Builder::new(Position(0));
        for (number, sizes) in work.iter().enumerate() {
            transaction(&mut builder, 10 * (number as u64 + 1), sizes);
        }
        builder.flush();
        let (mut found, mut position) = (vec![Vec::new(); work.len()], Position(0));
        for frame in builder.take() {
            let frame = Frame::parse(frame.bytes().clone()).unwrap();
            prop_assert_eq!(frame.header.after, position);
            let body = frame.open().unwrap();
            let (shapes, mut records) = body.contents().unwrap();
            let mut open = None;
            while let Some(record) = records.read().unwrap() {
                match record {
                    Record::Begin(begin) => open = Some(begin.commit.0 + 1),
                    Record::Change { shape, change: Change::Insert { new } } => {
                        prop_assert_eq!(shapes[shape as usize], open.unwrap().to_be_bytes());
                        found[open.unwrap() as usize / 10 - 1].push(new.0.len());
                    }
                    Record::Commit { end } => (open, position) = (None, end),
                    other => panic!("{other:?}"),
                }
            }
            prop_assert_eq!(frame.header.unfinished, open.is_some());
            prop_assert_eq!(frame.header.through, position);
            prop_assert!(open.is_none() || frame.header.after == position);
        }
        prop_assert_eq!(found, work);
    }
}

#[test]
fn a_frame_that_claims_too_much_is_refused_on_its_first_bytes() {
    let length = |bytes: usize| Frame::length(&(bytes as u32).to_be_bytes());
    assert_eq!((length(1088 << 20).is_ok(), length((1088 << 20) + 1).is_ok()), (true, false));
}
