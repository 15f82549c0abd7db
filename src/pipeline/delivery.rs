//! One container's plan on its way in: staged, then recorded as applied or as failed.

use anyhow::{anyhow, bail};

use super::{Container, Context, Event, guard, stage};
use crate::base::Fact;
use crate::facts::container::exemption::{self, Exemption};
use crate::facts::container::pid_translation::PidTranslation;
use crate::facts::container::shm::{self, DefaultShm};
use crate::facts::{Facts, Rootfs};
use crate::model::{Bind, Capabilities, Edit};
use crate::plan::{Plan, Printer, Report, Source, Unstaged};
use crate::state::ledger::Account;
use crate::state::records::{self, Header};
use crate::state::{pid_namespace, sweep};

/// A plan that is ready to apply. The way in ends it with `done` or `failed`.
pub struct Delivery {
    /// Empty in audit mode, and when no rule has anything to say. Parents come before their children.
    pub edits: Vec<Edit<Bind>>,
    capabilities: Capabilities,
    plan: Plan,
    json: String,
    header: Header,
    audit: bool,
    /// Why mounts were dropped.
    fault: Option<String>,
    /// The way in is to print the warnings on the container's stderr.
    prints_warnings: bool,
}

/// Plans, and writes what the mounts need. `None` means that the container is none of gpuhook's
/// business: no accelerator, a sandbox, or handled already.
pub fn prepare(context: &Context, container: Container, name: records::Name) -> anyhow::Result<Option<Delivery>> {
    let screened = exemption::screen(container.spec);
    if screened.as_ref().is_err_and(|exemption| container.doubt(context, exemption).is_none()) {
        return Ok(None);
    }
    let mut header = Header::new(name, container.spec);
    let strict = context.config().fail_on_error && !container.capabilities.is_service;
    guard::set_strict(strict);
    container.with_facts(context, screened, |facts| Delivery::new(context, facts, header.clone(), strict)).map_err(
        |cause| {
            header.failure = Some(format!("{cause:#}"));
            record(context, &container.capabilities, &header, None);
            cause.context(header.label())
        },
    )
}

impl Delivery {
    fn new(context: &Context, mut facts: Facts, mut header: Header, strict: bool) -> anyhow::Result<Option<Self>> {
        // Checked first so that a CUDA image on a host with no GPU never meets a broken configuration.
        if facts.exemption == Some(Exemption::NoAccelerator) && facts.devices.granted == 0 {
            return Ok(None);
        }
        let (config, capabilities) = (facts.config, facts.capabilities);
        if let Some(problem) = config.problems().next().filter(|_| strict).or(config.broken.as_ref()) {
            bail!("{problem}");
        }
        config.dropped.iter().for_each(|problem| log::warn!("a rule file is ignored: {problem}"));

        let (mut plan, mut fault) = (Plan::new(&facts), None);
        let is_spared = matches!(
            facts.exemption,
            Some(Exemption::NoAccelerator | Exemption::Handled | Exemption::Sandbox | Exemption::Isolated)
        );
        if is_spared && plan.limits.is_empty() {
            return Ok(None);
        }
        let needs_pin = !config.audit && plan.mounts().any(|mount| mount.source == Source::PidNamespace);
        if needs_pin && let Err(cause) = pid_namespace::source(context.state()) {
            facts = facts.given(PidTranslation(Fact::Unknown(fault.insert(format!("{cause:#}")).clone())));
            plan = Plan::new(&facts);
        }
        if let Some(size) = plan.edits.iter().find_map(Edit::shm_size).filter(|_| !config.audit)
            && let DefaultShm(Ok(shm::Kind::Mounted(source))) = facts.get()
            && let Err(cause) = Rootfs::open(source).map_err(Into::into).and_then(|shm| super::shm::grow(shm, size))
        {
            facts = facts.given(DefaultShm(Err(format!("{cause:#}"))));
            plan = Plan::new(&facts);
        }
        let mut json = Report::new(&plan, &facts).to_json();
        let mut edits = Vec::new();
        if !config.audit {
            edits = match stage::edits(context.state(), &facts, &plan, &json, &header.file_name) {
                Err(cause) if !strict => {
                    fault = Some(format!("nothing is mounted: {cause:#}"));
                    facts = facts.given(Unstaged(Some(format!("{cause:#}"))));
                    plan = Plan::new(&facts);
                    json = Report::new(&plan, &facts).to_json();
                    stage::edits(context.state(), &facts, &plan, &json, &header.file_name)?
                }
                staged => staged?,
            };
        }
        header.set_delivered(&edits);
        header.accounts = plan.limits.iter().filter(|_| !config.audit).filter_map(Account::of).collect();
        let prints_warnings = plan.printer == Printer::WayIn && !config.audit;
        Ok(Some(Self { edits, capabilities, plan, json, header, audit: config.audit, fault, prints_warnings }))
    }

    /// The lines that the way in itself is to write on the container's stderr.
    pub fn warnings_to_print(&self) -> String {
        if self.prints_warnings { self.plan.warning_lines() } else { String::new() }
    }

    /// Records the plan as applied.
    pub fn done(self, context: &Context) {
        let unrecorded = record(context, &self.capabilities, &self.header, Some(&self.json));
        let trouble = self.fault.as_deref().or(unrecorded.as_deref());
        context.announce(Event::Planned { container: &self.header, plan: &self.plan, audit: self.audit, trouble });
    }

    /// Records that the edits could not be applied, and returns the error to report.
    pub fn failed(mut self, context: &Context, cause: anyhow::Error) -> anyhow::Error {
        self.header.set_delivered(&[]);
        self.header.accounts.clear();
        self.header.failure = Some(format!("{cause:#}"));
        record(context, &self.capabilities, &self.header, Some(&self.json));
        anyhow!("{}: {cause:#}", self.header.label())
    }
}

/// Returns what went wrong. A missing record is no reason to deliver less.
fn record(context: &Context, capabilities: &Capabilities, header: &Header, plan: Option<&str>) -> Option<String> {
    match records::write(context.state(), header, plan) {
        Ok(is_new) => {
            if is_new && let Some(due) = sweep::count_record(context.state()) {
                if capabilities.is_service { due.run_later() } else { due.run() }
            }
            None
        }
        Err(error) => Some(format!("cannot record the plan in {}: {error}", context.state().path().display())),
    }
}
