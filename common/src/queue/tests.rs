use std::fs;

use bytesize::ByteSize;
use futures_util::FutureExt;
use tempfile::TempDir;

use super::*;
use crate::frame::Builder;
use crate::frame::tests::transaction;

const LIMITS: QueueLimits = QueueLimits { limit: ByteSize::mib(1), retain: Duration::from_secs(3600) };

fn started() -> (TempDir, Arc<Queue>) {
    let folder = TempDir::new().unwrap();
    let queue = Queue::open(folder.path(), LIMITS).unwrap();
    assert_eq!(queue.extent().span, None);
    queue.restart_at(Position(0)).unwrap();
    (folder, queue)
}

/// The frames of a transaction that ends 10 after the queue's last.
fn frames(queue: &Queue, sizes: &[usize]) -> Vec<Frame> {
    let after = queue.extent().through().unwrap();
    let mut builder = Builder::new(after);
    transaction(&mut builder, after.0 + 10, sizes);
    builder.flush();
    builder.take()
}

fn add(queue: &Queue, count: usize, sizes: &[usize]) {
    for _ in 0..count {
        frames(queue, sizes).iter().for_each(|frame| queue.append(frame).unwrap());
    }
}

fn ends_after(queue: &Arc<Queue>, position: u64) -> Result<Vec<u64>> {
    let (mut reader, mut ends) = (queue.read_after(Position(position))?, Vec::new());
    while let Some(frame) = reader.try_next()? {
        ends.extend((!frame.header.unfinished).then_some(frame.header.through.0));
    }
    Ok(ends)
}

fn edit(folder: &TempDir, number: u64, change: impl FnOnce(&mut Vec<u8>)) {
    let path = segment::path(folder.path(), number);
    let mut bytes = fs::read(&path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}

#[test]
fn reads_from_any_position_before_and_after_reopening() {
    let (folder, mut queue) = started();
    add(&queue, 30, &[20_000]);
    queue.sync().unwrap();
    assert!(segment::list(folder.path()).unwrap().len() > 3);
    for _ in 0..2 {
        for position in (0..=310).step_by(5) {
            let expected: Vec<u64> = (1..=30).map(|n| n * 10).filter(|end| *end > position).collect();
            assert_eq!(ends_after(&queue, position).unwrap(), expected);
        }
        drop(queue);
        queue = Queue::open(folder.path(), LIMITS).unwrap();
    }
}

#[test]
fn a_tail_torn_anywhere_is_cut_at_a_whole_transaction() {
    let (folder, queue) = started();
    add(&queue, 2, &[50]);
    queue.sync().unwrap();
    let synced = queue.extent().bytes as usize;
    add(&queue, 1, &[50]);
    let third = queue.extent().bytes as usize;
    add(&queue, 1, &[50]);
    drop(queue);
    let all = fs::read(segment::path(folder.path(), 1)).unwrap();
    for length in (synced..all.len()).step_by(7) {
        edit(&folder, 1, |bytes| *bytes = all[..length].to_vec());
        let queue = Queue::open(folder.path(), LIMITS).unwrap();
        add(&queue, 1, &[9]);
        assert_eq!(ends_after(&queue, 0).unwrap(), [10, 20, 30, 40][..if length < third { 3 } else { 4 }]);
    }
}

#[test]
fn a_lost_piece_takes_its_transaction_with_it() {
    let (folder, queue) = started();
    add(&queue, 1, &[50]);
    add(&queue, 1, &[300_000; 3]);
    drop(queue);
    edit(&folder, 2, |bytes| bytes.truncate(HEAD_BYTES as usize));
    assert_eq!(ends_after(&Queue::open(folder.path(), LIMITS).unwrap(), 0).unwrap(), [10]);
    assert_eq!(segment::list(folder.path()).unwrap(), [1]);
}

#[test]
fn damage_takes_its_segment_and_those_before_and_no_more() {
    type Harm = fn(&TempDir);
    let harms: [(Harm, Option<u64>); 7] = [
        (|folder| edit(folder, 1, |bytes| bytes[500] ^= 1), Some(10)),
        (|folder| edit(folder, 2, |bytes| bytes[500] ^= 1), Some(20)),
        (|folder| edit(folder, 2, |bytes| bytes.truncate(10)), Some(20)),
        (|folder| segment::remove(folder.path(), 2).unwrap(), Some(20)),
        (|folder| edit(folder, 3, |bytes| bytes[500] ^= 1), None),
        (|folder| edit(folder, 3, |bytes| bytes.truncate(HEAD_BYTES as usize)), None),
        (|folder| segment::remove(folder.path(), 3).unwrap(), None),
    ];
    for (number, (harm, start)) in harms.iter().enumerate() {
        for is_open in [false, true] {
            let (folder, mut queue) = started();
            add(&queue, 3, &[200_000]);
            queue.sync().unwrap();
            harm(&folder);
            if !is_open {
                drop(queue);
                queue = Queue::open(folder.path(), LIMITS).unwrap();
            }
            assert_eq!(ends_after(&queue, 0), Err(moved()), "harm {number}");
            let Extent { span, losses, .. } = queue.extent();
            assert_eq!((span, losses), (start.map(|start| (Position(start), Position(30))), 1), "harm {number}");
            assert!(start.is_none_or(|start| ends_after(&queue, start).unwrap().ends_with(&[30])));
            drop(queue);
            let reopened = Queue::open(folder.path(), LIMITS).unwrap().extent();
            assert_eq!((reopened.span, reopened.losses), (span, 0), "harm {number}");
        }
    }
}

#[test]
fn a_failed_sync_gives_up_only_what_came_after_the_last_good_one() {
    let (folder, queue) = started();
    add(&queue, 2, &[50]);
    queue.sync().unwrap();
    drop(queue);
    let queue = Queue::open(folder.path(), LIMITS).unwrap();
    add(&queue, 2, &[200_000]);
    let (mut reader, loss, next) = (queue.read_after(Position(0)).unwrap(), queue.next_loss(), frames(&queue, &[1]));
    queue.doubt_unsynced(moved());
    assert!(loss.now_or_never().is_some() && queue.append(&next[0]).is_err() && queue.sync().is_err());
    assert_eq!(queue.drop_unfinished(), Ok(Some(Position(20))));
    add(&queue, 3, &[50]);
    assert!(reader.try_next().is_err());
    assert_eq!(ends_after(&queue, 30).unwrap(), [40, 50]);
}

#[test]
fn only_a_reader_inside_a_dropped_transaction_must_start_again() {
    let (_folder, queue) = started();
    add(&queue, 1, &[50]);
    queue.append(&frames(&queue, &[300_000; 2])[0]).unwrap();
    let [mut before, mut inside] = [0, 10].map(|position| queue.read_after(Position(position)).unwrap());
    assert!(!before.try_next().unwrap().unwrap().header.unfinished);
    assert!(inside.try_next().unwrap().unwrap().header.unfinished);
    assert_eq!(queue.drop_unfinished(), Ok(Some(Position(10))));
    add(&queue, 1, &[50]);
    assert_eq!(before.try_next().unwrap().unwrap().header.through, Position(20));
    assert!(matches!(inside.try_next(), Err(Fault::Restart(_))));
}

#[test]
fn a_full_queue_pushes_back_and_keeps_what_is_not_applied() {
    let (_folder, queue) = started();
    add(&queue, 8, &[200_000]);
    queue.trim().unwrap();
    assert!(queue.room().now_or_never().is_none());
    assert_eq!(queue.extent().span, Some((Position(0), Position(80))));
    queue.release(Durable::after_sync(Position(40)));
    queue.trim().unwrap();
    assert!(queue.room().now_or_never().is_some());
    assert_eq!(ends_after(&queue, 40).unwrap(), [50, 60, 70, 80]);
    assert_eq!(ends_after(&queue, 30), Err(moved()));
}

#[test]
fn the_limit_gives_way_inside_a_transaction() {
    let (_folder, queue) = started();
    for frame in frames(&queue, &[300_000; 6]) {
        assert!(!queue.extent().full);
        queue.append(&frame).unwrap();
    }
    assert!(queue.extent().full);
    queue.release(Durable::after_sync(Position(10)));
    add(&queue, 1, &[50]);
    queue.trim().unwrap();
    assert!(queue.extent().bytes < 1000);
}

#[test]
fn applied_frames_stay_until_retain_has_passed() {
    let (folder, queue) = started();
    add(&queue, 3, &[150_000]);
    drop(queue);
    for (retain, start) in [(LIMITS.retain, 0), (Duration::ZERO, 20)] {
        let queue = Queue::open(folder.path(), QueueLimits { retain, ..LIMITS }).unwrap();
        queue.release(Durable::after_sync(Position(30)));
        queue.trim().unwrap();
        assert_eq!(queue.extent().span, Some((Position(start), Position(30))));
    }
}

#[test]
fn a_frame_that_leaves_a_gap_is_refused() {
    let (_folder, queue) = started();
    let mut builder = Builder::new(Position(5));
    transaction(&mut builder, 10, &[1]);
    builder.flush();
    assert_eq!(queue.append(&builder.take()[0]), Err(Fault::Gap { needed: Position(0), oldest: Position(5) }));
}
