//! Where a host's NVML answers come from.

use std::path::PathBuf;
use std::time::Duration;

use super::Answer;
use crate::host::Files;
use crate::state::StateDir;

#[derive(Default)]
pub struct Nvml {
    library: Option<PathBuf>,
    saved: Option<Answer>,
}

impl Nvml {
    pub fn saved(answer: Option<Answer>) -> Self {
        Self { library: None, saved: answer }
    }

    pub fn live(library: Option<PathBuf>, _root: Option<PathBuf>, _state: &StateDir, _wait: Duration) -> Self {
        Self { library, saved: None }
    }

    pub fn library(&self, _files: &Files) -> Option<PathBuf> {
        self.library.clone()
    }

    pub fn answer(&self, _files: &Files) -> Option<&Answer> {
        self.saved.as_ref()
    }
}
