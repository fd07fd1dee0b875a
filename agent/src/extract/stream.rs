//! The stream gear: `START_REPLICATION`, for when the link is caught up.

use std::time::{Duration, Instant};

use syncline_common::codec::Fields;
use syncline_common::pg::{EPOCH_MICROS, Wire};
use syncline_common::{Fault, Position, Result, lock};

use super::decode::{Decoder, Stumble};
use super::{Extraction, gears};
use crate::source::slot;

const TICK: Duration = Duration::from_secs(1);
/// Progress with no changes in it costs the target a commit, so it is passed on only this often.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(3);
/// Waking for every message slows the walsender, so under load the socket is left to fill.
const FILL_PAUSE: Duration = Duration::from_micros(200);
/// The stream is under load once this many messages come within one window. A frame is then cut per window.
const BUSY_MESSAGES: u32 = 100;
const WINDOW: Duration = Duration::from_millis(2);

struct Follower<'a> {
    extraction: &'a Extraction,
    decoder: Decoder,
    confirmed: Position,
    last_frame: Instant,
    streamed_bytes: u64,
}

/// Returns when the queue is full, or ranges would be faster.
pub async fn follow(
    extraction: &Extraction,
    wire: &mut Wire,
    position: Position,
    confirmed: Position,
    setbacks: u32,
) -> Result<(), Stumble> {
    let dialect = &extraction.dialect;
    let name =
        if dialect.two_phase { slot::copy(wire, &dialect.publication).await? } else { dialect.publication.clone() };
    let options = dialect.options(|name, value| format!("{name} '{value}'"));
    wire.start(&format!("START_REPLICATION SLOT {name} LOGICAL {position} ({options})")).await?;
    let decoder = Decoder::new(extraction.dialect.clone(), position);
    let mut follower = Follower { extraction, decoder, confirmed, last_frame: Instant::now(), streamed_bytes: 0 };
    let (mut last_tick, mut window_began, mut messages, mut was_busy) = (Instant::now(), Instant::now(), 0, false);
    let mut timer = tokio::time::interval(TICK);
    loop {
        let (count, reply_wanted) = follower.drain(wire)?;
        if reply_wanted {
            // A server that shuts down waits until the flushed position catches up, unless none is given.
            wire.send(&feedback(follower.decoder.builder.position(), Position::default())).await?;
        }
        let now = Instant::now();
        messages += count;
        let window_ends = now >= window_began + WINDOW;
        if window_ends {
            (was_busy, messages, window_began) = (messages >= BUSY_MESSAGES, 0, now);
        }
        let busy = count > 0 && (was_busy || messages >= BUSY_MESSAGES);
        if !busy || window_ends {
            follower.decoder.builder.flush();
        }
        if now >= last_tick + TICK / 2 {
            last_tick = now;
            follower.tick(wire).await?;
            extraction.dialect.confirm()?;
        }
        follower.append()?;
        if extraction.queue.extent().full || follower.outrun(setbacks) {
            return Ok(());
        }
        if busy {
            std::thread::sleep(FILL_PAUSE);
            tokio::task::yield_now().await;
        }
        tokio::select! {
            biased;
            filled = wire.fill() => drop(filled?),
            () = std::future::ready(()), if busy => {}
            _ = timer.tick() => {}
        }
    }
}

impl Follower<'_> {
    /// Decodes what has arrived. Returns the number of messages, and whether the server wants a reply.
    fn drain(&mut self, wire: &mut Wire) -> Result<(u32, bool), Stumble> {
        let (mut count, mut reply_wanted) = (0, false);
        while let Some(message) = wire.take()? {
            let mut fields = Fields(message.body);
            match (message.tag, fields.u8()) {
                (b'd', Ok(b'w')) => {
                    fields.bytes(24)?;
                    self.decoder.feed(fields.0)?;
                    self.streamed_bytes += fields.0.len() as u64;
                    while self.decoder.replay()? {
                        self.append()?;
                    }
                    count += 1;
                }
                (b'd', Ok(b'k')) => {
                    // The server has sent every commit before this position.
                    self.decoder.builder.advance(Position(fields.u64()?));
                    fields.u64()?;
                    reply_wanted |= fields.u8()? == 1;
                }
                (b'N', _) => self.decoder.notice(&message)?,
                (b'c' | b'C' | b'Z', _) => {
                    let side = syncline_common::Side::Source;
                    return Err(Fault::Disconnected { side, cause: "the server ended the stream".into() }.into());
                }
                _ => {}
            }
        }
        Ok((count, reply_wanted))
    }

    fn append(&mut self) -> Result<()> {
        for frame in self.decoder.builder.take() {
            self.extraction.queue.append(&frame)?;
            self.last_frame = Instant::now();
        }
        Ok(())
    }

    async fn tick(&mut self, wire: &mut Wire) -> Result<()> {
        let Extraction { shared, queue, .. } = self.extraction;
        self.decoder.builder.packing = *lock(&shared.packing);
        if self.last_frame.elapsed() >= PROGRESS_INTERVAL {
            self.decoder.builder.flush_progress();
        }
        if self.behind().is_some_and(|(behind, _)| behind == 0) {
            shared.note("gear", Vec::new());
        }
        self.confirmed = slot::confirmable(shared, queue, self.confirmed);
        wire.send(&feedback(self.decoder.builder.position(), self.confirmed)).await
    }

    /// Bytes of log ahead of the stream, and between the restart point and it, as of the last poll.
    fn behind(&self) -> Option<(u64, u64)> {
        let (reading, position) = (lock(&self.extraction.shared.reading), self.decoder.builder.position());
        let reading = reading.as_ref()?;
        Some((reading.flushed.bytes_since(position), position.bytes_since(reading.slot.as_ref()?.restart?)))
    }

    /// Only just after a commit, so that no long transaction is thrown away half read.
    fn outrun(&self, setbacks: u32) -> bool {
        let Some((behind, reread)) = self.behind() else { return false };
        gears::stream_is_outrun(behind, reread, self.streamed_bytes, setbacks) && !self.decoder.builder.in_pieces()
    }
}

fn feedback(received: Position, confirmed: Position) -> Vec<u8> {
    let now = std::time::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_micros() as i64 - EPOCH_MICROS);
    let positions = [received, confirmed, confirmed].map(|position| position.0.to_be_bytes());
    [b"d\0\0\0\x26r", positions.as_flattened(), &now.to_be_bytes(), &[0]].concat()
}
