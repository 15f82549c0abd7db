//! Takes gpuhook's edits out of a bundle that is used again.
//!
//! What was applied is noted in a member of the spec itself, which runtimes ignore. A container could
//! forge an annotation, but engines write no member that they do not know.

use serde::{Deserialize, Serialize};

use crate::facts::container::spec_file::SpecText;
use crate::model::payload::{self, PRELOAD_FILE, UNDELIVERED};
use crate::model::spec::Mount;
use crate::model::variable::{self, LISTS, OUTPUTS};
use crate::model::{Bind, Edit, Spec};
use crate::state::{copies, store};
use crate::ways::splice::{Object, Splice, to_json};
use crate::ways::{edit, stderr};

pub const MEMBER: &str = "gpuhook";

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Applied {
    env: Vec<Change>,
    args: Vec<String>,
    shm_option: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Change {
    name: String,
    before: Option<String>,
    after: String,
}

impl Applied {
    pub fn new(spec: &Spec, edits: &[Edit<Bind>]) -> Self {
        let env = variable::resolve(edits.iter().filter_map(Edit::variable), |name| spec.variable(name));
        let change =
            |(name, after): (String, String)| Change { before: spec.variable(&name).map(Into::into), name, after };
        let args = edits.iter().filter_map(Edit::argument).map(Into::into).collect();
        Self {
            env: env.into_iter().map(change).collect(),
            args,
            shm_option: edits.iter().find_map(Edit::shm_size).map(edit::size_option),
        }
    }

    /// `None` for a spec that another way in, or gpuhook 0.1, has edited.
    pub fn read(document: &SpecText) -> Option<Self> {
        serde_json::from_str(Object::of(document).ok()?.get(MEMBER)?).ok()
    }

    /// A variable's value without gpuhook. What was changed by hand since then stays.
    fn restore(&self, name: &str, value: &str) -> Option<String> {
        match self.env.iter().find(|change| change.name == name && change.after == value) {
            Some(change) => change.before.clone(),
            None if OUTPUTS.contains(&name) => None,
            None if LISTS.contains(&name) && value.split(':').any(payload::holds) => {
                let own: Vec<&str> = value.split(':').filter(|entry| !payload::holds(entry)).collect();
                (!own.is_empty()).then(|| own.join(":"))
            }
            None => Some(value.into()),
        }
    }

    pub fn withdraw(&self, document: &SpecText) -> anyhow::Result<String> {
        let (top, mut splice) = (Object::of(document)?, Splice::new(document.text));
        let mut mounts = top.elements("mounts")?;
        mounts.retain(|mount| !serde_json::from_str(mount).is_ok_and(|mount| is_own(&mount)));
        let added = self.shm_option.as_ref().map(|option| format!(",{}", to_json(option)));
        let restore = |mount: &&str| match &added {
            Some(added) if serde_json::from_str(mount).is_ok_and(|it: Mount| it.is_at("/dev/shm")) => {
                mount.replacen(added, "", 1)
            }
            _ => mount.to_string(),
        };
        splice.keep(&top, "mounts", &mounts.iter().map(restore).collect::<Vec<_>>());
        if let Some(process) = top.get("process").map(Object::parse).transpose()? {
            let mut env = Vec::new();
            for element in process.elements("env")? {
                let entry: String = serde_json::from_str(element)?;
                match entry.split_once('=').map(|(name, value)| (name, value, self.restore(name, value))) {
                    Some((name, value, own)) if own.as_deref() != Some(value) => {
                        env.extend(own.map(|own| to_json(&format!("{name}={own}"))));
                    }
                    _ => env.push(element.into()),
                }
            }
            splice.keep(&process, "env", &env);
            let mut args = process.elements("args")?;
            for added in self.args.iter().map(to_json) {
                args.iter().rposition(|argument| *argument == added).map(|position| args.remove(position));
            }
            splice.keep(&process, "args", &args);
        }
        if let Some(annotations) = top.get("annotations").map(Object::parse).transpose()? {
            annotations.get(UNDELIVERED).inspect(|_| splice.remove(&annotations, UNDELIVERED));
        }
        if let Some(hooks) = top.get("hooks").map(Object::parse).transpose()? {
            for stage in ["createRuntime", "poststart"] {
                let mut own = hooks.elements(stage)?;
                own.retain(|hook| !stderr::is_hook(hook));
                splice.keep(&hooks, stage, &own);
            }
        }
        let text = splice.finish();
        let mut splice = Splice::new(&text);
        splice.remove(&Object::parse(&text)?, MEMBER);
        Ok(splice.finish())
    }
}

/// Whether gpuhook added this mount to a spec that it has handled.
pub fn is_own(mount: &Mount) -> bool {
    let is_among_the_images = mount.destination == PRELOAD_FILE || mount.destination.ends_with("/gpuhook.pth");
    let is_shared = mount.options == Bind::options(false) && store::name_of(mount.source.as_ref()).is_some();
    let is_copy = mount.options == Bind::options(true) && copies::name_of(mount.source.as_ref()).is_some();
    payload::holds(&mount.destination) || (is_among_the_images && (is_shared || is_copy))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Variable;

    const ORIGINAL: &str = r#"{"process":{"env":["A=\u0031","PYTHONPATH=/app:"],"args":["vllm"]},"mounts":[{"destination":"/dev/shm","options":["size=64m"]}],"annotations":{"b":"1","a":"2"},"hooks":{"createRuntime":[{"path":"/own"}]}}"#;

    fn edited() -> String {
        let env = [
            ("PYTHONPATH", "/.gpuhook/python"),
            ("LD_PRELOAD", "/.gpuhook/l.so"),
            ("GPUHOOK_APPLIED", "vram"),
            ("B", "1"),
        ];
        let bind = |destination: &str| Bind {
            source: "/state/files/1".into(),
            destination: destination.into(),
            writable: false,
        };
        let mut edits = env.map(|(name, value)| Edit::Variable(Variable::new(name, value))).to_vec();
        edits.extend([bind("/.gpuhook/plan.json"), bind(PRELOAD_FILE)].map(Edit::File));
        edits.extend([Edit::Argument("--flag".into()), Edit::Annotation(UNDELIVERED, "why".into())]);
        edits.push(Edit::ShmSize(crate::base::Bytes(1 << 30)));
        let spec = serde_json::from_str(ORIGINAL).unwrap();
        let member = Some((MEMBER, to_json(&Applied::new(&spec, &edits))));
        let document = SpecText::new(ORIGINAL.as_bytes(), "spec").unwrap();
        edit::spec(&document, &spec, &edits, edit::Extras { hook: stderr::hook(&spec, "warning\n"), member }).unwrap()
    }

    fn withdrawn(edited: &str) -> String {
        let document = SpecText::new(edited.as_bytes(), "spec").unwrap();
        Applied::read(&document).unwrap().withdraw(&document).unwrap()
    }

    #[test]
    fn withdrawing_leaves_the_containers_own_entries() {
        let edited = edited();
        assert!(edited.contains(r#""A=\u0031","PYTHONPATH=/app::/.gpuhook/python","LD_PRELOAD="#), "{edited}");
        assert!(edited.contains(r#"["size=64m","size=1073741824"]"#), "{edited}");
        assert!(edited.contains("hook warn") && edited.contains(r#""vllm","--flag""#), "{edited}");
        assert_eq!(withdrawn(&edited), ORIGINAL);
    }

    #[test]
    fn what_was_changed_by_hand_stays() {
        let edited = edited().replace("B=1", "B=2").replace("PYTHONPATH=/app:", "PYTHONPATH=/new:/app:");
        let withdrawn = withdrawn(&edited);
        assert!(withdrawn.contains(r#""PYTHONPATH=/new:/app:","B=2"]"#), "{withdrawn}");
    }
}
