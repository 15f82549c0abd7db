//! Reads a container's files through a child process that has few rights, and that can be abandoned.
//!
//! gpuhook's own process parses nothing of an image and touches no volume. It puts [`questions`] to
//! the child. Once the child is late, each further answer is the one for files that are out of sight.

mod child;
mod confine;
mod process;
mod questions;
mod spare;
#[cfg(test)]
mod tests;

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::ops::Deref;
use std::path::PathBuf;
use std::time::Duration;

use serde::de::DeserializeOwned;

pub use self::spare::expire_spare;

use self::process::{Child, Silence};
use self::spare::Tenant;
use super::Rootfs;
use super::container::mount_point::Rights;
use super::container::visible::Devices;
use super::image::{Cache, Image, Package, Sight, Site};
use crate::base::Fact;
use crate::model::launch::Launch;
use crate::model::software::{Shows, Software};
use crate::model::{Capabilities, Device, Spec, Vendor};

/// How long a start waits for its reader, over all questions.
pub const PATIENCE: Duration = Duration::from_secs(1);
/// Each crash costs the answer that was being read, and a new child.
const MOST_CRASHES: u32 = 3;

/// A container's files, as the process that answers has them.
pub struct View<'a> {
    pub spec: &'a Spec,
    pub capabilities: Capabilities,
    pub rootfs: Fact<&'a Rootfs>,
    pub rights: Rights,
    image: Image<'a>,
}

impl<'a> Deref for View<'a> {
    type Target = Image<'a>;

    fn deref(&self) -> &Image<'a> {
        &self.image
    }
}

impl<'a> View<'a> {
    fn new(spec: &'a Spec, capabilities: Capabilities, rootfs: Fact<&'a Rootfs>, sight: Sight) -> Self {
        let image = Image::new(spec, rootfs.known().copied()).with_sight(sight);
        Self { spec, capabilities, rootfs, rights: Rights::Own, image }
    }
}

/// Without a rootfs, every fact of the image is unknown.
pub struct Reader<'a> {
    spec: &'a Spec,
    capabilities: Capabilities,
    rootfs: &'a Fact<Rootfs>,
    /// Answers from the spec alone.
    spec_only: View<'a>,
    child: RefCell<Option<Child>>,
    ending: RefCell<Option<Child>>,
    cache: Option<PathBuf>,
    patience: Cell<Duration>,
    crashes: Cell<u32>,
    is_abandoned: Cell<bool>,
    failure: OnceCell<String>,
    answers: RefCell<BTreeMap<Vec<u8>, Vec<u8>>>,
    /// The questions that the child has, or is to get, and has not answered.
    open: RefCell<VecDeque<Vec<u8>>>,
    launch: OnceCell<Launch>,
    sites: OnceCell<Fact<Vec<Site>>>,
}

impl<'a> Reader<'a> {
    /// The child starts with the first question.
    pub fn new(spec: &'a Spec, capabilities: Capabilities, rootfs: &'a Fact<Rootfs>) -> Self {
        let unseen = rootfs.as_ref().and_then(|_| Fact::Absent);
        let spec_only =
            View::new(spec, capabilities, unseen, Sight::Nothing("the image's files are not in sight".into()));
        let (child, ending, crashes, is_abandoned, failure, answers, open, launch, sites) = Default::default();
        let (cache, patience) = (None, PATIENCE.into());
        Self {
            spec,
            capabilities,
            rootfs,
            spec_only,
            child,
            ending,
            cache,
            patience,
            crashes,
            is_abandoned,
            failure,
            answers,
            open,
            launch,
            sites,
        }
    }

    /// Keeps what is costly to read in `folder`, for the next container.
    pub fn caching_in(self, folder: PathBuf) -> Self {
        Self { cache: Some(folder), ..self }
    }

    pub fn waiting(self, patience: Duration) -> Self {
        Self { patience: patience.into(), ..self }
    }

    pub fn rootfs(&self) -> Option<&'a Rootfs> {
        self.rootfs.known()
    }

    pub fn is_in_sight(&self) -> bool {
        self.rootfs.known().is_some() && !self.is_abandoned.get()
    }

    /// Why some facts of the files are unknown, if a child was late or died.
    pub fn failure(&self) -> Option<&str> {
        self.failure.get().map(String::as_str)
    }

    /// Has the child answer what nearly every start asks, while its parent does other work.
    pub fn read_ahead(&self, devices: &Devices) {
        if self.is_in_sight() {
            let vendor = devices.visible.first().and_then(Device::vendor);
            let driver = devices.driver(Vendor::Nvidia).and_then(|version| version.parse().ok());
            questions::usual(vendor, driver).for_each(|question| self.enqueue(question));
            self.with_child(|_| Ok(()));
        }
    }

    /// Keeps the child as a spare, or else lets it end while the plan is staged. A later question starts one anew.
    pub fn rest(&self) {
        let Some(mut child) = self.child.take() else { return };
        match self.tenant() {
            Some(tenant) if child.release() => spare::keep(tenant, child),
            _ => drop(self.ending.replace(Some(child).inspect(Child::end))),
        }
    }

    fn tenant(&self) -> Option<Tenant> {
        Tenant::of(self.spec, self.capabilities, self.rootfs.known()?)
    }

    /// What the container will really run.
    pub fn launch(&self) -> &Launch {
        self.launch.get_or_init(|| self.follow())
    }

    /// Whether the launch alone shows that `software` will run.
    pub fn starts(&self, software: Software) -> bool {
        self.launch().starts(software)
    }

    /// Whether the container may run `software`, by its launch and then by its files.
    pub fn shows(&self, software: Software) -> Shows {
        self.launch().shows(software).unwrap_or_else(|| self.has(software))
    }

    /// The folders of Python packages, the one that the command is likeliest to use first.
    pub fn sites(&self) -> Fact<&[Site]> {
        self.sites.get_or_init(|| self.site_list()).as_ref().map(Vec::as_slice)
    }

    /// The first copy of a package. `name` is in lower case, with `_` for `-`.
    pub fn package(&self, name: &str) -> Fact<Package<'_>> {
        self.sites().and_then(|sites| Package::first(self.launch(), sites, name))
    }

    /// The child's answer, or else `locally`'s. A question is put only once.
    fn ask<T: DeserializeOwned>(&self, question: Vec<u8>, needs_rootfs: bool, locally: impl FnOnce(&View) -> T) -> T {
        if needs_rootfs && self.rootfs.known().is_none() {
            return locally(&self.spec_only);
        }
        self.enqueue(question.clone());
        while !self.answers.borrow().contains_key(&question) {
            // If the child fails, the answer to the oldest question stays empty.
            let reply = self.with_child(|child| child.answer(&self.patience)).unwrap_or_default();
            let (answer, for_cache) = child::split(&reply);
            self.cache.iter().for_each(|folder| Cache::store(folder, for_cache));
            self.answers.borrow_mut().extend(self.open.borrow_mut().pop_front().map(|it| (it, answer.into())));
        }
        serde_json::from_slice(&self.answers.borrow()[&question]).unwrap_or_else(|_| locally(&self.after_failure()))
    }

    fn enqueue(&self, question: Vec<u8>) {
        if !self.answers.borrow().contains_key(&question) && !self.open.borrow().contains(&question) {
            self.open.borrow_mut().push_back(question);
        }
    }

    /// With one that has every open question.
    fn with_child<T>(&self, work: impl FnOnce(&mut Child) -> Result<T, Silence>) -> Option<T> {
        if self.is_abandoned.get() {
            return None;
        }
        let spare = || spare::take(&self.tenant()?);
        let start = || Child::start(self.spec, spare(), |sight, link| self.serve(sight, link));
        let done = self.child.take().map_or_else(start, Ok).and_then(|mut child| {
            child.ask(&self.open.borrow(), &self.patience)?;
            Ok((work(&mut child)?, child))
        });
        match done {
            Ok((result, child)) => {
                self.child.replace(Some(child));
                Some(result)
            }
            Err(silence) => {
                self.crashes.set(self.crashes.get() + 1);
                self.is_abandoned.set(silence != Silence::Crashed || self.crashes.get() == MOST_CRASHES);
                self.failure.get_or_init(|| silence.to_string());
                None
            }
        }
    }

    fn after_failure(&self) -> View<'a> {
        let why = self.failure.get_or_init(|| Silence::Crashed.to_string());
        View::new(self.spec, self.capabilities, Fact::Unknown(why.clone()), Sight::Nothing(why.clone()))
    }
}

#[cfg(test)]
impl Reader<'_> {
    /// Those that wait for their answers.
    pub fn open_questions(&self) -> Vec<String> {
        self.open.borrow().iter().map(|question| String::from_utf8_lossy(question).into()).collect()
    }
}
