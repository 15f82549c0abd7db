//! From a spec to edits that are ready to apply: the steps that `explain` and every way in share.

mod context;
mod delivery;
mod event;
pub mod guard;
mod link;
pub mod shm;
mod stage;

pub use context::{Context, HOOK_NVML_WAIT, LastGood};
pub use delivery::prepare;
pub use event::{Ending, Event, Failure, Health, Observer};

use std::cell::LazyCell;
use std::time::Duration;

use crate::base::Fact;
use crate::facts::container::exemption::{self, Exemption};
use crate::facts::container::grants::Grants;
use crate::facts::container::names;
use crate::facts::container::visible::Devices;
use crate::facts::host::EngineProcess;
use crate::facts::{Facts, Rootfs, reader};
use crate::model::{Capabilities, Spec};
use crate::plan::{self, Plan, Report, Verdicts};
use crate::rules::{Listing, gpu_request};

/// A container as a way in presents it.
#[derive(Clone, Copy)]
pub struct Container<'a> {
    pub spec: &'a Spec,
    pub capabilities: Capabilities,
    /// Called only for a container that has an accelerator.
    pub rootfs: &'a dyn Fn(&Spec) -> Fact<Rootfs>,
    /// How long its files may take, from now on.
    pub patience: &'a dyn Fn() -> Duration,
    pub engine: EngineProcess,
}

impl<'a> Container<'a> {
    /// With the rootfs that the spec names.
    pub fn new(spec: &'a Spec, capabilities: Capabilities) -> Self {
        let engine = if capabilities.is_service { EngineProcess::Unseen } else { EngineProcess::Parent };
        Self { spec, capabilities, rootfs: &Rootfs::of, patience: &|| reader::PATIENCE, engine }
    }

    /// The grants on which the operator's limits are planned despite an exemption.
    fn unproven_grants(&self, context: &Context, exemption: &Exemption) -> Option<Grants> {
        exemption.unproven_grants(self.spec).filter(|_| context.config().has_limits())
    }

    fn with_facts<T>(
        self,
        context: &Context,
        screened: Result<Grants, Exemption>,
        work: impl FnOnce(Facts) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let config = &*context.config().for_namespace(self.spec.pod_namespace());
        let host = context.host()?.serving(self.engine);
        let is_sure = screened.as_ref().is_ok_and(|grants| exemption::is_sure_of_a_gpu(self.spec, grants, config));
        let seen = LazyCell::new(|| match screened {
            Ok(grants) => exemption::examine(self.spec, &grants, config, &host),
            Err(exemption) => {
                let examined = self
                    .unproven_grants(context, &exemption)
                    .map(|it| exemption::examine(self.spec, &it, config, &host));
                (examined.map_or_else(Devices::default, |(devices, _)| devices), Some(exemption))
            }
        });
        let is_spared = !is_sure && seen.0.granted == 0 && seen.1.as_ref().is_some_and(Exemption::stops_every_rule);
        let rootfs = if is_spared { Fact::Absent } else { (self.rootfs)(self.spec) };
        let facts = Facts::new(self.spec, config, &host, self.capabilities, &rootfs, Default::default());
        let mut facts = facts.caching_in(context.state());
        // The child then reads the image while this process reads the host.
        if is_sure && plan::reads_ahead(&facts) {
            facts.image.read_ahead(&Devices::default());
        }
        (facts.devices, facts.exemption) = seen.clone();
        work(facts.waiting((self.patience)()))
    }
}

/// Plans, and writes nothing.
pub fn dry_run(context: &Context, container: Container) -> anyhow::Result<Report> {
    names::look_up(container.spec, container.spec.id().unwrap_or_default());
    Container { engine: EngineProcess::Any, ..container }.with_facts(
        context,
        exemption::screen(container.spec),
        |facts| {
            let mut plan = Plan::new(&facts, &Verdicts::of(&facts, Listing::All), None);
            if facts.exemption == Some(Exemption::NoAccelerator) {
                let rootfs = (container.rootfs)(container.spec);
                let seen = Default::default();
                let with_files = Facts::new(facts.spec, facts.config, facts.host, facts.capabilities, &rootfs, seen);
                plan.notes.extend(
                    gpu_request::forgotten(&with_files).map(|note| format!("{}: {note}", gpu_request::RULE.name)),
                );
            }
            Ok(Report::new(&plan, &facts))
        },
    )
}
