//! The child process for a shared library: it turns the protocol into the calls of `syncline_routine.h`.

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;

use bumpalo::Bump;
use libloading::Library;
use syncline_common::{Fault, Result};

use crate::protocol::{self, Call, Change, Op, Outcome, Reply, Row, Text, Verb};

const PASS: c_int = 0;
const DROP: c_int = 1;

#[repr(C)]
struct Column {
    name: *const c_char,
    value: *const c_char,
}

#[repr(C)]
struct Columns {
    first: *const Column,
    count: usize,
}

#[repr(C)]
struct RawChange {
    op: c_int,
    position: *const c_char,
    schema: *const c_char,
    table: *const c_char,
    old: Columns,
    new: Columns,
}

#[repr(C)]
struct Context {
    version: c_int,
    link: *const c_char,
    state: *mut c_void,
    message: *const c_char,
    emit: unsafe extern "C" fn(*mut Context, *const RawChange),
}

type Plain = unsafe extern "C" fn(*mut Context) -> c_int;
type Edit = unsafe extern "C" fn(*mut Context, *const RawChange) -> c_int;

thread_local! {
    static EMITTED: RefCell<Vec<Result<Change<'static>, &'static str>>> = const { RefCell::new(Vec::new()) };
}

/// # Safety
/// The pointer is null, or leads to bytes that end in a zero.
unsafe fn text(pointer: *const c_char) -> Result<Option<Text<'static>>, &'static str> {
    let text = (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_str()).transpose();
    Ok(text.map_err(|_| "it emitted text that is not UTF-8")?.map(|text| Text(text.to_string().into())))
}

/// # Safety
/// The change is as the header describes it. If it is not, only this child process suffers.
unsafe extern "C" fn emit(_: *mut Context, change: *const RawChange) {
    let row = |columns: &Columns| {
        let columns =
            (!columns.first.is_null()).then(|| unsafe { std::slice::from_raw_parts(columns.first, columns.count) });
        let column = |column: &Column| unsafe {
            Ok::<_, &'static str>((text(column.name)?.ok_or("it emitted a column with no name")?, text(column.value)?))
        };
        columns.map(|columns| columns.iter().map(column).collect::<Result<_, _>>().map(Row)).transpose()
    };
    let copy = || {
        let change = unsafe { change.as_ref() }.ok_or("it emitted NULL")?;
        let op = [Op::Insert, Op::Update, Op::Delete, Op::Copy].into_iter().find(|op| *op as c_int == change.op);
        let (schema, table) = unsafe { (text(change.schema)?, text(change.table)?) };
        let op = op.ok_or("it emitted a change that is no insert, update or delete")?;
        Ok(Change { op, position: None, schema, table, old: row(&change.old)?, new: row(&change.new)? })
    };
    EMITTED.with_borrow_mut(|emitted| emitted.push(copy()));
}

fn terminated(arena: &Bump, text: Option<&Text<'_>>) -> *const c_char {
    let Some(Text(text)) = text else { return std::ptr::null() };
    let bytes = arena.alloc_slice_fill_copy(text.len() + 1, 0u8);
    bytes[..text.len()].copy_from_slice(text.as_bytes());
    bytes.as_ptr().cast()
}

fn raw(arena: &Bump, change: &Change<'_>) -> RawChange {
    let column = |(name, value): &(Text, Option<Text>)| Column {
        name: terminated(arena, Some(name)),
        value: terminated(arena, value.as_ref()),
    };
    let [old, new] = [&change.old, &change.new].map(|row| match row {
        Some(Row(row)) => {
            Columns { first: arena.alloc_slice_fill_iter(row.iter().map(column)).as_ptr(), count: row.len() }
        }
        None => Columns { first: std::ptr::null(), count: 0 },
    });
    let [position, schema, table] =
        [&change.position, &change.schema, &change.table].map(|text| terminated(arena, text.as_ref()));
    RawChange { op: change.op as c_int, position, schema, table, old, new }
}

struct Loaded {
    begin: Plain,
    edit: Edit,
    end: Plain,
    /// At a fixed address, which the library may keep.
    context: *mut Context,
    _library: Library,
}

impl Loaded {
    fn load(file: &Path) -> Result<Self, libloading::Error> {
        let (link, state, message) = (std::ptr::null(), std::ptr::null_mut(), std::ptr::null());
        let context =
            Box::into_raw(Box::new(Context { version: protocol::VERSION as c_int, link, state, message, emit }));
        // SAFETY: running this library is what the operator has asked for, and the types are the header's.
        unsafe {
            let library = Library::new(file)?;
            let (begin, edit, end) =
                (*library.get(b"hds_ubegin")?, *library.get(b"hds_uedit")?, *library.get(b"hds_uend")?);
            Ok(Self { begin, edit, end, context, _library: library })
        }
    }

    /// Whether a function has kept its change, or else why it failed.
    fn judge(&self, function: &str, status: c_int) -> Result<bool, String> {
        if status == PASS || status == DROP {
            return Ok(status == PASS);
        }
        // SAFETY: the context is never freed, and the header says how long its message lasts.
        let message = unsafe { text((*self.context).message) }?;
        Err(message.map_or(format!("{function} returned {status}"), |message| message.0.into()))
    }

    fn answer(&self, call: Call<'_>, arena: &mut Bump) -> Result<Vec<Outcome<'static>>, String> {
        let one = |change: &Change| {
            arena.reset();
            // SAFETY: the change and all that it points to stay in the arena until the next reset.
            let keeps = self.judge("hds_uedit", unsafe { (self.edit)(self.context, &raw(arena, change)) })?;
            let emitted = EMITTED.take().into_iter().map(|change| change.map(Some)).collect::<Result<Vec<_>, _>>()?;
            Ok((!keeps || !emitted.is_empty()).then(|| keeps.then_some(None).into_iter().chain(emitted).collect()))
        };
        // SAFETY: the context and the link's name are never freed.
        match call.call {
            Verb::Edit => return call.changes.iter().map(one).collect(),
            Verb::Begin => unsafe {
                (*self.context).link = terminated(Box::leak(Box::default()), call.link.as_ref());
                self.judge("hds_ubegin", (self.begin)(self.context))?
            },
            Verb::End => self.judge("hds_uend", unsafe { (self.end)(self.context) })?,
        };
        Ok(Vec::new())
    }
}

/// Serves calls from standard input until the last. Blocks.
pub fn host(file: &Path) -> Result<()> {
    let failed = |error: &dyn std::error::Error| Fault::Refused(error.to_string());
    // What the library prints must not get among the replies.
    let mut replies = File::from(nix::unistd::dup(std::io::stdout()).map_err(|error| failed(&error))?);
    nix::unistd::dup2_stdout(std::io::stderr()).map_err(|error| failed(&error))?;
    let (loaded, mut arena) = (Loaded::load(file).map_err(|error| failed(&error))?, Bump::new());
    for line in BufReader::with_capacity(1 << 20, std::io::stdin()).lines() {
        // A line that is cut short means that the worker has gone.
        let Some(call) = line.as_ref().ok().and_then(|line| serde_json::from_str::<Call>(line).ok()) else { break };
        let is_last = call.call == Verb::End;
        let reply = match loaded.answer(call, &mut arena) {
            Ok(results) => Reply { results: results.iter().any(Option::is_some).then_some(results), error: None },
            Err(error) => Reply { results: None, error: Some(error) },
        };
        // If nobody listens, the next call is the last.
        let _ = replies.write_all(&protocol::line(&reply));
        if is_last {
            return Ok(());
        }
    }
    loaded.answer(Call::of(Verb::End, Vec::new()), &mut arena).map(drop).map_err(Fault::Refused)
}
