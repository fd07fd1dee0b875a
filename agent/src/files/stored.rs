//! The copies that loaded files have held, kept beside the queue until import has passed them. Every call blocks.
//!
//! Each is a folder named for its snapshot's position. In it are the files `copy`, and one named for each table, all in
//! the format of a queue file. It gets its name only once all of it is synced.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use syncline_common::mapped::TableId;
use syncline_common::queue_file::{self, Copy, Reader, Section, Tally};
use syncline_common::{Fault, Position, Result, folder};

pub struct Copies(pub PathBuf);

impl Copies {
    fn path(&self, position: Position) -> PathBuf {
        self.0.join(format!("copy-{:016x}", position.0))
    }

    fn positions(&self) -> Vec<Position> {
        let position =
            |entry: std::fs::DirEntry| u64::from_str_radix(entry.file_name().to_str()?.strip_prefix("copy-")?, 16).ok();
        std::fs::read_dir(&self.0).into_iter().flatten().flatten().filter_map(position).map(Position).collect()
    }

    /// The first whose snapshot is not before a position.
    pub fn first_from(&self, position: Position) -> Result<Option<Copy>> {
        let Some(found) = self.positions().into_iter().filter(|own| *own >= position).min() else { return Ok(None) };
        match Reader::open(&self.path(found).join("copy"))?.section()? {
            Some((Section::Copy(copy), _)) => Ok(Some(*copy)),
            _ => Err(Fault::StateDamaged { path: self.path(found), cause: "it describes no copy".into() }),
        }
    }

    pub fn rows(&self, position: Position, table: TableId) -> Option<PathBuf> {
        Some(self.path(position).join(table.to_string())).filter(|file| file.exists())
    }

    pub fn remove_before(&self, position: Position) {
        // One that stays is tried again at the next call.
        self.positions()
            .into_iter()
            .filter(|own| *own < position)
            .for_each(|own| drop(std::fs::remove_dir_all(self.path(own))));
    }

    pub fn begin(&self, position: Position) -> Result<Unfinished> {
        let draft = self.0.join("copying");
        let _ = std::fs::remove_dir_all(&draft);
        folder::create(&draft).map(|()| Unfinished { draft, place: self.path(position), position, file: None })
    }
}

pub struct Unfinished {
    draft: PathBuf,
    place: PathBuf,
    pub position: Position,
    file: Option<(BufWriter<File>, Tally)>,
}

impl Unfinished {
    fn close_file(&mut self) -> std::io::Result<()> {
        let Some((mut file, tally)) = self.file.take() else { return Ok(()) };
        file.write_all(&Section::End(tally.checksum()).encode())?;
        file.into_inner()?.sync_data()
    }

    /// Adds a section, to a new file if that is named.
    pub fn add(&mut self, name: Option<&str>, section: &[u8]) -> Result<()> {
        let draft = self.draft.clone();
        let mut write = |draft: &Path| {
            if let Some(name) = name {
                self.close_file()?;
                let file = BufWriter::new(File::create(draft.join(name))?);
                self.file.insert((file, Tally::default())).0.write_all(&queue_file::opening())?;
            }
            self.file.as_mut().map_or(Ok(()), |(file, tally)| file.write_all(section).map(|()| tally.add(section)))
        };
        write(&draft).map_err(|error| Fault::disk(&draft, error))
    }

    pub fn finish(mut self) -> Result<()> {
        self.close_file().map_err(|error| Fault::disk(&self.draft, error))?;
        folder::sync(&self.draft)?;
        // An earlier load of the same file may have got this far.
        let placed = if self.place.exists() {
            std::fs::remove_dir_all(&self.draft)
        } else {
            std::fs::rename(&self.draft, &self.place)
        };
        placed.map_err(|error| Fault::disk(&self.place, error))?;
        folder::sync(&self.place.with_file_name("."))
    }
}
