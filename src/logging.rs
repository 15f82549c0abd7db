//! Log lines, to stderr and the journal. Every line is escaped here, whatever its source.
//!
//! No variable steers logging: a hook may inherit the container's environment.

use std::io::Write;
use std::os::unix::net::UnixDatagram;
use std::sync::OnceLock;

use log::{Level, LevelFilter, Log, Metadata, Record};

use crate::text;

const JOURNAL_SOCKET: &str = "/run/systemd/journal/socket";
const LONGEST_LINE: usize = 4000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sink {
    /// Commands for people, and the service, whose stderr is collected.
    Stderr,
    /// The wrapper, whose stderr may be the container's.
    Journal,
    /// Hooks, whose stderr some engines discard.
    Both,
}

/// Chooses where logs go. The first call wins.
pub fn start(sink: Sink) {
    static SINK: OnceLock<Sink> = OnceLock::new();
    if log::set_logger(SINK.get_or_init(|| sink)).is_ok() {
        log::set_max_level(LevelFilter::Info);
    }
}

impl Log for Sink {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.level() <= Level::Info
    }

    fn log(&self, record: &Record) {
        let message = record.args().to_string();
        let message = text::shorten(&message, LONGEST_LINE);
        let message = text::escape(&message);
        let (label, priority) = match record.level() {
            Level::Error => ("error: ", 3),
            Level::Warn => ("warning: ", 4),
            _ => ("", 6),
        };
        // A log line that cannot be written must not fail a container start.
        if *self != Self::Journal {
            let _ = std::io::stderr().write_all(format!("gpuhook: {label}{message}\n").as_bytes());
        }
        if *self != Self::Stderr {
            let _ = to_journal(priority, &message);
        }
    }

    fn flush(&self) {}
}

fn to_journal(priority: u8, message: &str) -> std::io::Result<usize> {
    let socket = UnixDatagram::unbound()?;
    socket.set_nonblocking(true)?;
    let entry = format!("SYSLOG_IDENTIFIER=gpuhook\nPRIORITY={priority}\nMESSAGE={message}\n");
    socket.send_to(entry.as_bytes(), JOURNAL_SOCKET)
}
