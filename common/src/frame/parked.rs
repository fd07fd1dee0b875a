//! A prepared transaction's records, set aside until it is committed. Nothing depends on them outliving the process.

use std::fs::File;
use std::io::{Read, Seek, Write};
use std::path::Path;
use std::sync::Arc;

use super::builder::{CUT_BYTES, Shapes};
use super::{Records, put_record};
use crate::change::Record;
use crate::codec::{Fields, Malformed};
use crate::{Fault, Result};

#[derive(Default)]
pub struct Parked {
    shapes: Shapes,
    /// The earlier records, in a file with no name, and the length of each piece there that is still to be replayed.
    spilt: Option<File>,
    pieces: std::collections::VecDeque<usize>,
    replaying: bool,
    records: Vec<u8>,
}

impl Parked {
    /// The record names tables by their places in `shapes`. What outgrows a frame goes to a file in `folder`.
    pub fn push(&mut self, shapes: &[Arc<[u8]>], mut record: Record<'_>, folder: &Path) -> Result<()> {
        let places = match &mut record {
            Record::Change { shape, .. } => std::slice::from_mut(shape),
            Record::Truncate { shapes } => shapes,
            _ => &mut [],
        };
        places.iter_mut().for_each(|place| *place = self.shapes.place(&shapes[*place as usize]));
        put_record(&mut self.records, &record);
        if self.records.len() >= CUT_BYTES {
            let file = self.spilt.take().map_or_else(|| tempfile::tempfile_in(folder), Ok);
            let written = file.and_then(|file| self.spilt.insert(file).write_all(&self.records));
            written.map_err(|error| Fault::disk(folder, error))?;
            self.pieces.push_back(self.records.len());
            self.records.clear();
        }
        Ok(())
    }

    /// Hands over the records of the next piece, with the shapes that they name. Returns whether there is another.
    pub fn replay(
        &mut self,
        folder: &Path,
        mut each: impl FnMut(&[Arc<[u8]>], Record<'_>) -> Result<(), Malformed>,
    ) -> Result<bool> {
        let (spilt, mut piece) = (self.pieces.pop_front().zip(self.spilt.as_mut()), Vec::new());
        let more = spilt.is_some();
        if let Some((length, file)) = spilt {
            piece.resize(length, 0);
            let placed = if std::mem::replace(&mut self.replaying, true) { Ok(()) } else { file.rewind() };
            placed.and_then(|()| file.read_exact(&mut piece)).map_err(|error| Fault::disk(folder, error))?;
        }
        let mut records = Records(Fields(if more { &piece } else { &self.records }));
        while let Some(record) = records.read()? {
            each(&self.shapes.all, record)?;
        }
        Ok(more)
    }
}
