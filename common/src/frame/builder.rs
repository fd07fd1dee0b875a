//! Cutting a stream of records into frames.

use std::sync::Arc;

use foldhash::HashMap;

use super::{Frame, Header, put_counted, put_record};
use crate::Position;
use crate::change::{Begin, Record};
use crate::codec::Malformed;
use crate::packing::Packing;

/// The builder cuts a frame at about this size.
pub(super) const CUT_BYTES: usize = 256 << 10;

/// The transaction that a builder is in.
struct Open {
    begin: Begin,
    /// Whether a piece of it has been cut already.
    in_pieces: bool,
    changes: bool,
    events: bool,
}

/// The encoded shapes that some records name.
#[derive(Default)]
pub struct Shapes {
    pub(super) all: Vec<Arc<[u8]>>,
    /// Each one's place, by its address.
    places: HashMap<usize, u32>,
}

impl Shapes {
    /// The number by which the next record can name a shape.
    #[inline]
    pub fn place(&mut self, shape: &Arc<[u8]>) -> u32 {
        *self.places.entry(shape.as_ptr().addr()).or_insert_with(|| {
            self.all.push(shape.clone());
            self.all.len() as u32 - 1
        })
    }
}

/// Cuts a stream of records into frames.
#[derive(Default)]
pub struct Builder {
    /// Describes `records[..whole_bytes]`, the whole transactions that wait to be cut.
    header: Header,
    records: Vec<u8>,
    whole_bytes: usize,
    open: Option<Open>,
    pub shapes: Shapes,
    pub packing: Packing,
    body: Vec<u8>,
    ready: Vec<Frame>,
}

impl Builder {
    pub fn new(after: Position) -> Self {
        Self { header: Header { after, through: after, ..Header::default() }, ..Self::default() }
    }

    /// The position that the records so far cover.
    pub fn position(&self) -> Position {
        self.header.through
    }

    /// Whether it is inside a transaction that is too long for one frame.
    pub fn in_pieces(&self) -> bool {
        self.open.as_ref().is_some_and(|open| open.in_pieces)
    }

    #[inline]
    pub fn push(&mut self, record: &Record<'_>) -> Result<(), Malformed> {
        put_record(&mut self.records, record);
        match (record, &mut self.open) {
            (Record::Begin(begin), None) => {
                self.open = Some(Open { begin: *begin, in_pieces: false, changes: false, events: false });
            }
            (Record::Begin(_), Some(_)) | (_, None) => return Err(Malformed("transactions are not properly nested")),
            (Record::Commit { end }, Some(open)) => {
                let in_pieces = open.in_pieces;
                if !(open.changes || open.events || in_pieces) {
                    self.records.truncate(self.whole_bytes);
                } else {
                    self.header.unix_micros =
                        self.header.unix_micros.or(open.changes.then_some(open.begin.unix_micros));
                    self.header.events |= open.events;
                    self.whole_bytes = self.records.len();
                }
                self.open = None;
                self.advance(*end);
                if in_pieces || self.whole_bytes >= CUT_BYTES {
                    self.cut(self.header, self.whole_bytes);
                }
            }
            (_, Some(open)) => {
                open.changes |= record.is_users();
                open.events |= matches!(record, Record::Event(_));
                let alters = matches!(record, Record::Event(event) if event.alters());
                if alters || self.records.len() - self.whole_bytes >= CUT_BYTES {
                    self.cut_piece(alters);
                }
            }
        }
        Ok(())
    }

    /// Notes that nothing more commits before `position`. Has no effect inside a transaction.
    pub fn advance(&mut self, position: Position) {
        if self.open.is_none() {
            self.header.through = self.header.through.max(position);
        }
    }

    /// Cuts the whole transactions that are waiting.
    pub fn flush(&mut self) {
        if self.whole_bytes > 0 {
            self.cut(self.header, self.whole_bytes);
        }
    }

    /// As `flush`, and makes a frame even if it only records progress.
    pub fn flush_progress(&mut self) {
        if self.whole_bytes > 0 || self.header.through > self.header.after {
            self.cut(self.header, self.whole_bytes);
        }
    }

    /// The frames cut so far.
    #[inline]
    pub fn take(&mut self) -> Vec<Frame> {
        std::mem::take(&mut self.ready)
    }

    fn cut_piece(&mut self, alters: bool) {
        self.flush_progress();
        let Some(open) = &mut self.open else { return };
        open.in_pieces = true;
        let (begin, events) = (open.begin, std::mem::take(&mut open.events));
        let header = Header { unfinished: true, unix_micros: Some(begin.unix_micros), events, alters, ..self.header };
        self.cut(header, self.records.len());
        put_record(&mut self.records, &Record::Begin(begin));
    }

    fn cut(&mut self, header: Header, record_bytes: usize) {
        self.body.clear();
        self.body.extend_from_slice(&(self.shapes.all.len() as u32).to_be_bytes());
        for shape in &self.shapes.all {
            put_counted(&mut self.body, shape);
        }
        self.body.extend_from_slice(&self.records[..record_bytes]);
        self.ready.push(Frame::seal(header, &self.body, self.packing));
        self.records.drain(..record_bytes);
        self.whole_bytes = 0;
        self.header = Header { after: header.through, through: header.through, ..Header::default() };
        // Records that stay behind still name shapes by their present places.
        if self.records.is_empty() {
            self.shapes.all.clear();
            self.shapes.places.clear();
        }
        // One very large change must not hold its memory for good.
        self.body.clear();
        self.body.shrink_to(4 * CUT_BYTES);
        self.records.shrink_to(4 * CUT_BYTES);
    }
}
