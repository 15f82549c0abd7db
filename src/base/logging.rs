//! Log lines, to stderr and the journal. Every line is escaped here, whatever its source.
//!
//! No variable steers the log of a hook or the wrapper, which may inherit the container's environment.

use std::ffi::CStr;
use std::io::{IoSlice, Write as _};
use std::sync::OnceLock;

use log::{Level, LevelFilter, Log, Metadata, Record};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::Access;
use rustix::net::{AddressFamily, SendAncillaryBuffer, SendFlags, SocketAddrUnix, SocketFlags, SocketType};

use crate::base::text;

const JOURNAL_SOCKET: &CStr = c"/run/systemd/journal/socket";
const LONGEST_LINE: usize = 4000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sink {
    /// The half of a hook's log that the engine may show.
    Stderr,
    /// The wrapper, whose stderr may be the container's.
    Journal,
    /// Hooks, whose stderr some engines discard.
    Both,
}

static SINK: OnceLock<Sink> = OnceLock::new();

/// The logger of the commands for people and of the service. `RUST_LOG` sets its level.
pub fn to_stderr() -> env_logger::Builder {
    let mut builder = env_logger::Builder::new();
    builder.filter_level(LevelFilter::Info).parse_default_env();
    builder.format(|out, record| writeln!(out, "{}{}", prefix(record.level()), inert(&record.args().to_string())));
    builder
}

pub fn prefix(level: Level) -> &'static str {
    match level {
        Level::Error => "gpuhook: error: ",
        Level::Warn => "gpuhook: warning: ",
        Level::Info => "gpuhook: ",
        Level::Debug | Level::Trace => "gpuhook: debug: ",
    }
}

/// Chooses where the log of a hook or the wrapper goes. The first call wins.
pub fn start(sink: Sink) {
    if log::set_logger(SINK.get_or_init(|| sink)).is_ok() {
        log::set_max_level(LevelFilter::Info);
    }
}

/// Logs one line. A hook's stderr gets no `detail`, since some runtimes show it to the container,
/// which prints the same text itself.
pub fn with_detail(level: Level, summary: &str, detail: &str) {
    let (summary, detail) = (inert(summary), inert(detail));
    let whole = [&*summary, if detail.is_empty() { "" } else { ": " }, &detail];
    match SINK.get() {
        Some(Sink::Both) => {
            Sink::Stderr.write(level, &[&summary]);
            Sink::Journal.write(level, &whole);
        }
        Some(sink) => sink.write(level, &whole),
        None => log::log!(level, "{}", whole.concat()),
    }
}

/// Logs an error made of up to three fixed texts, without allocating or locking.
pub fn from_signal_handler(parts: &[&'static str]) {
    // A full stderr may be the very thing that held the hook up.
    let mut stderr = [PollFd::from_borrowed_fd(rustix::stdio::stderr(), PollFlags::OUT)];
    let has_room = rustix::event::poll(&mut stderr, Some(&Timespec::default())) == Ok(1);
    if let Some(&sink) = SINK.get() {
        if has_room { sink } else { Sink::Journal }.write(Level::Error, parts);
    }
}

pub fn inert(message: &str) -> String {
    text::escape(&text::shorten(message, LONGEST_LINE)).into_owned()
}

impl Sink {
    /// A line that cannot be written must not fail a container start.
    fn write(self, level: Level, parts: &[&str]) {
        let for_journal = match level {
            Level::Error => "SYSLOG_IDENTIFIER=gpuhook\nPRIORITY=3\nMESSAGE=",
            Level::Warn => "SYSLOG_IDENTIFIER=gpuhook\nPRIORITY=4\nMESSAGE=",
            _ => "SYSLOG_IDENTIFIER=gpuhook\nPRIORITY=6\nMESSAGE=",
        };
        let part = |position: usize| parts.get(position).copied().unwrap_or_default();
        let line = |start| [start, part(0), part(1), part(2), "\n"].map(|text| IoSlice::new(text.as_bytes()));
        if self != Self::Journal {
            let _ = rustix::io::writev(rustix::stdio::stderr(), &line(prefix(level)));
        }
        if self != Self::Stderr {
            let _ = to_journal(&line(for_journal));
        }
    }
}

impl Log for Sink {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.level() <= Level::Info
    }

    fn log(&self, record: &Record) {
        self.write(record.level(), &[&inert(&record.args().to_string())]);
    }

    fn flush(&self) {}
}

fn to_journal(entry: &[IoSlice]) -> rustix::io::Result<usize> {
    // Making a socket costs ten times as much.
    rustix::fs::access(JOURNAL_SOCKET, Access::EXISTS)?;
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, flags, None)?;
    let address = SocketAddrUnix::new(JOURNAL_SOCKET)?;
    rustix::net::sendmsg_addr(socket, &address, entry, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL)
}
