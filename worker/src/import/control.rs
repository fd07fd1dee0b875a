//! Every rule of when import runs and by which method. No I/O.
//!
//! The state is stored on the target, with the position, so it outlives a kill and a move to another worker. Orders
//! wait in Raft under rising numbers until the state says that they were obeyed, so each counts once. A failure is
//! not part of it: whoever takes the link up next tries again.

use serde::{Deserialize, Serialize};
use syncline_common::Position;
use syncline_common::conflict::{ChangeId, Keep};
use syncline_common::control::{Order, Stop};
use syncline_common::definition::import::{Action, Code, Import, Method, Start};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    Importing,
    /// A restart event counts if it lies beyond this position.
    Paused {
        listens_after: Position,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Session {
    Open,
    EndsAtEvent,
    EndsAt(Position),
    /// After a plain stop, the next start goes by the definition. After any other, it inherits this state.
    Ended {
        plainly: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Control {
    pub mode: Mode,
    pub method: Method,
    session: Session,
    pauses_at_event: bool,
    /// In seconds since the Unix epoch.
    pub resumes_at: Option<u64>,
    /// The definition's method when it was last looked at.
    defined_method: Method,
    /// The number of the last order.
    pub obeyed: u64,
    /// Whether the first copy is done. Until then import runs in any mode, as far as the copy needs it to.
    pub copied: bool,
    /// The last commit that `ddl = "pause"` has paused before, and that import may therefore apply.
    pub paused_for: Position,
    /// What operators have decided about changes that are still to be imported.
    pub settlements: Vec<(ChangeId, Keep)>,
}

/// The moment at which something happens.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    pub unix_seconds: u64,
    /// The end of the import queue.
    pub received: Position,
}

impl Control {
    pub fn new(import: &Import, now: Now) -> Self {
        let (method, (pauses_at_event, resumes_at, obeyed, copied, settlements)) = (import.method, Default::default());
        let (mode, session) = (Mode::Importing, Session::Open);
        let mut control = Self {
            mode,
            method,
            session,
            pauses_at_event,
            resumes_at,
            defined_method: method,
            obeyed,
            copied,
            paused_for: Position::default(),
            settlements,
        };
        control.start_as_defined(import, now);
        control
    }

    fn start_as_defined(&mut self, import: &Import, now: Now) {
        self.resume(Some(import.method));
        if import.start == Start::Paused {
            self.pause(now.received);
            self.resumes_at = import.start_after.map(|after| now.unix_seconds + after.as_secs_f64().ceil() as u64);
        }
    }

    pub fn stopped(&self) -> bool {
        matches!(self.session, Session::Ended { .. })
    }

    /// The position that import must not pass.
    pub fn limit(&self) -> Option<Position> {
        if let Session::EndsAt(position) = self.session { Some(position) } else { None }
    }

    fn pause(&mut self, listens_after: Position) {
        if self.mode == Mode::Importing {
            self.mode = Mode::Paused { listens_after };
        }
        (self.pauses_at_event, self.resumes_at) = (false, None);
    }

    /// Import stands before a change of the schema, whose transaction commits here.
    pub fn meet_schema_change(&mut self, commit: Position) {
        self.paused_for = commit;
        self.pause(commit);
    }

    pub fn resume(&mut self, method: Option<Method>) {
        (self.mode, self.method) = (Mode::Importing, method.unwrap_or(self.method));
        (self.pauses_at_event, self.resumes_at) = (false, None);
    }

    /// A stop never overrides a pause. So with no restart event before its limit, it ends where import stands.
    pub fn end_paused(&mut self) {
        self.session = Session::Ended { plainly: true };
    }

    pub fn obey(&mut self, number: u64, order: &Order, import: &Import, now: Now) {
        if number <= self.obeyed {
            return;
        }
        self.obeyed = number;
        match (order, self.session) {
            (Order::Start, session) => {
                self.session = Session::Open;
                if session == (Session::Ended { plainly: true }) {
                    self.start_as_defined(import, now);
                }
            }
            (_, Session::Ended { .. }) => {}
            (Order::Stop(Stop::Drained(position)), _) => self.session = Session::EndsAt(*position),
            (Order::Stop(Stop::Event), _) => self.session = Session::EndsAtEvent,
            (Order::Stop(Stop::Immediate | Stop::Force), _) => self.session = Session::Ended { plainly: false },
            (Order::Pause { at_event: true }, _) if self.mode == Mode::Importing => self.pauses_at_event = true,
            (Order::Pause { .. }, _) => self.pause(now.received),
            (Order::Resume(method), _) => self.resume(*method),
            (Order::Resolve(change, keep), _) => {
                self.settlements.retain(|(other, _)| other != change);
                self.settlements.push((*change, *keep));
            }
        }
    }

    /// Acts on an event whose transaction ends at `end`, and has just been imported. Returns whether counters are reset.
    pub fn meet(&mut self, code: Code, end: Position, import: &Import) -> bool {
        let action = import.on_event.get(&code);
        // A command outranks the event's own meaning.
        if self.session == Session::EndsAtEvent {
            self.session = Session::Ended { plainly: false };
        }
        match action {
            _ if self.pauses_at_event => self.pause(end),
            // Only a later event of the same transaction, or one within the first copy, is met while paused.
            _ if self.mode != Mode::Importing && import.restarts(code).is_some() => {
                self.resume(import.restarts(code).flatten())
            }
            Some(Action::Pause) => self.pause(end),
            Some(Action::SwitchTransaction) => self.method = Method::Transaction,
            Some(Action::SwitchTable) => self.method = Method::Table,
            Some(Action::ResetCounters) => return true,
            Some(Action::Resume | Action::ResumeTransaction | Action::ResumeTable | Action::Sync) | None => {}
        }
        false
    }

    /// Draws what follows from the position, the time and the definition.
    pub fn review(&mut self, position: Position, import: &Import, unix_seconds: u64) {
        if std::mem::replace(&mut self.defined_method, import.method) != import.method {
            self.method = import.method;
        }
        if !self.stopped() && self.resumes_at.is_some_and(|due| due <= unix_seconds) {
            self.resume(None);
        }
        if self.limit().is_some_and(|limit| position >= limit) {
            self.session = Session::Ended { plainly: true };
        }
        self.settlements.retain(|(change, _)| change.commit >= position);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Now = Now { unix_seconds: 1000, received: Position(50) };

    struct Play {
        control: Control,
        import: Import,
    }

    impl Play {
        /// Codes 1 to 5 restart by table, switch to table, switch to transaction, reset and pause.
        fn new(start: Start) -> Self {
            let actions = [
                Action::ResumeTable,
                Action::SwitchTable,
                Action::SwitchTransaction,
                Action::ResetCounters,
                Action::Pause,
            ];
            let import = Import { start, on_event: (1..).map(code).zip(actions).collect(), ..Import::default() };
            Self { control: Control { copied: true, ..Control::new(&import, NOW) }, import }
        }

        fn order(mut self, order: Order) -> Self {
            self.control.obey(self.control.obeyed + 1, &order, &self.import, NOW);
            self.at(10, 1000)
        }

        fn event(mut self, number: u8) -> Self {
            assert_eq!(self.control.meet(code(number), Position(20), &self.import), number == 4);
            self.at(20, 1000)
        }

        fn at(mut self, position: u64, unix_seconds: u64) -> Self {
            self.control.review(Position(position), &self.import, unix_seconds);
            self
        }

        #[track_caller]
        fn is(self, expected: &str) -> Self {
            let mode = match self.control.mode {
                _ if self.control.stopped() => "stopped".into(),
                Mode::Importing => "importing".into(),
                Mode::Paused { listens_after } => format!("paused after {}", listens_after.0),
            };
            assert_eq!(format!("{mode} by {:?}", self.control.method).to_lowercase(), expected);
            self
        }
    }

    fn code(number: u8) -> Code {
        number.to_string().parse().unwrap()
    }

    #[test]
    fn only_a_plain_stop_makes_the_next_start_go_by_the_definition() {
        let running =
            || Play::new(Start::Paused).is("paused after 50 by transaction").order(Order::Resume(Some(Method::Table)));
        let drained = running().order(Order::Stop(Stop::Drained(Position(30)))).is("importing by table").at(30, 1000);
        drained.is("stopped by table").order(Order::Start).is("paused after 50 by transaction");
        for stop in [Stop::Immediate, Stop::Force] {
            running().order(Order::Stop(stop)).is("stopped by table").order(Order::Start).is("importing by table");
        }
        running()
            .order(Order::Stop(Stop::Event))
            .is("importing by table")
            .event(77)
            .is("stopped by table")
            .order(Order::Start)
            .is("importing by table");
    }

    #[test]
    fn a_timed_start_fires_once_unless_a_command_comes_first() {
        let timed = || {
            let import = Import {
                start: Start::Paused,
                start_after: Some(std::time::Duration::from_secs(5400)),
                method: Method::Table,
                ..Import::default()
            };
            Play { control: Control::new(&import, NOW), import }
        };
        timed().at(10, 6399).is("paused after 50 by table").at(10, 6400).is("importing by table");
        timed().order(Order::Pause { at_event: false }).at(10, 9000).is("paused after 50 by table");
    }

    #[test]
    fn events_mean_what_is_defined_and_restart_events_nothing_while_import_runs() {
        let play = Play::new(Start::Now).event(1).event(77).event(4).is("importing by transaction");
        play.event(2)
            .is("importing by table")
            .event(3)
            .is("importing by transaction")
            .event(5)
            .is("paused after 20 by transaction");
    }

    #[test]
    fn a_pending_pause_wins_over_the_events_own_meaning() {
        let pending = || Play::new(Start::Now).order(Order::Pause { at_event: true }).is("importing by transaction");
        for number in [1, 2, 77] {
            pending().event(number).is("paused after 20 by transaction");
        }
        pending().order(Order::Resume(None)).event(2).is("importing by table");
    }

    #[test]
    fn a_stop_does_not_import_past_a_pause() {
        let mut play = Play::new(Start::Now)
            .order(Order::Stop(Stop::Drained(Position(99))))
            .event(5)
            .is("paused after 20 by transaction");
        play.control.end_paused();
        play.is("stopped by transaction").order(Order::Start).is("importing by transaction");
    }

    #[test]
    fn an_order_counts_once() {
        let mut play = Play::new(Start::Now).order(Order::Resume(None)).event(5);
        play.control.obey(1, &Order::Resume(None), &play.import, NOW);
        play.is("paused after 20 by transaction");
    }
}
