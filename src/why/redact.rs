//! Takes out of a text what could be a secret, or name a person or a machine.

use regex_lite::{Captures, Regex};

const HIDDEN: &str = "[hidden]";
/// Unicode's white space, for the inside of a class. The matcher's own `\s` has only ASCII's.
const SPACE: &str = r"\s\x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000";
/// Paths below these say nothing of their user.
const SYSTEM_FOLDERS: &str = "/dev/ /etc/ /lib/ /lib64/ /opt/rocm /opt/conda/ /opt/venv/ /proc/ /run/cdi /run/nvidia /sbin/ \
                              /sys/ /usr/ /var/run/cdi /.gpuhook";

pub struct Redactor {
    /// Texts that are known to be private, longest first.
    known: Vec<String>,
    private: Regex,
    path: Regex,
}

impl Redactor {
    pub fn new(known: impl IntoIterator<Item = String>) -> Self {
        let mut known: Vec<String> = known.into_iter().filter(|text| text.len() >= 3).collect();
        known.sort_by_key(|text| std::cmp::Reverse(text.len()));
        let private = [
            r#"[A-Za-z][A-Za-z0-9+]*://[^\s"'`]+"#,
            r"[A-Za-z0-9._+-]+@[A-Za-z0-9-]+\.[A-Za-z0-9.-]+",
            r#"(?i:token|secret|passw(or)?d|api[-_]?key|access[-_]?key|credentials?|authorization)["']?[\s]*[=:][\s]*(Bearer )?[^\s]+"#,
            r"(?i:bearer) [^\s]+",
            r"\b[0-9]{1,3}(\.[0-9]{1,3}){3}\b",
            r"\b([0-9A-Fa-f]{2}:){5}[0-9A-Fa-f]{2}\b",
            r"\b[0-9A-Fa-f]{1,4}(:[0-9A-Fa-f]{1,4}){7}\b|\b[0-9A-Fa-f]{4}(:[0-9A-Fa-f]{1,4})*::[0-9A-Fa-f:]+",
            r"\b((GPU|MIG)-)?[0-9A-Fa-f]{8}(-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}\b",
            r"\b(hf_|sk-|gh[pousr]_|github_pat_|glpat-|nvapi-|xox[abp]-|AKIA|eyJ)[A-Za-z0-9._-]{8,}",
            r"\b[0-9A-Fa-f]{12,}\b|\b[A-Za-z0-9]{32,}\b",
        ];
        let compiled = |pattern: &str| Regex::new(&pattern.replace(r"\s", SPACE)).expect("the pattern is valid");
        Self { known, private: compiled(&private.join("|")), path: compiled(r#"(^|[\s"'`(=:\[])(/[^\s"'`():,\]]+)"#) }
    }

    pub fn apply(&self, text: &str) -> String {
        let text = self.private.replace_all(text, HIDDEN);
        let text = self.path.replace_all(&text, |found: &Captures| {
            let (before, path) = (&found[1], &found[2]);
            let name = path.rsplit('/').next().unwrap_or_default();
            match SYSTEM_FOLDERS.split_whitespace().any(|folder| format!("{path}/").starts_with(folder)) {
                true => format!("{before}{path}"),
                false if name.starts_with("lib") && name.contains(".so") => format!("{before}{HIDDEN}/{name}"),
                false => format!("{before}{HIDDEN}"),
            }
        });
        self.known.iter().fold(text.into_owned(), |text, known| without_word(&text, known))
    }
}

fn without_word(text: &str, word: &str) -> String {
    let (mut result, mut end) = (String::new(), 0);
    for (at, _) in text.match_indices(word) {
        let is_inside =
            text[..at].ends_with(char::is_alphanumeric) || text[at + word.len()..].starts_with(char::is_alphanumeric);
        if !is_inside {
            result.extend([&text[end..at], HIDDEN]);
            end = at + word.len();
        }
    }
    result + &text[end..]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_and_names_go_and_versions_stay() {
        let redactor = Redactor::new(["ada".into(), "hunter2".into()]);
        for private in [
            "https://ada:pw@example.org/x",
            "someone@example.org",
            "HF_TOKEN=abc",
            "hf_abcdefghijkl",
            "10.0.0.7",
            "fd00::7",
            "GPU-8348c24e-1d1a-c23d-67e1-bcda48011c88",
            "/home/someone/project/train.py",
            "hunter2",
            "ada",
        ] {
            let hidden = redactor.apply(&format!("at {private} again"));
            assert!(hidden == "at [hidden] again" || hidden == "at HF_[hidden] again", "{hidden}");
        }
        assert_eq!(redactor.apply("连接10.0.0.7失败"), "连接[hidden]失败");
        let public =
            "adapter 0000:03:00.0, driver 550.54.15, /usr/lib/libcuda.so.1, c10::cuda, nvidia.com/gpu=all, /dev/shm";
        assert_eq!(redactor.apply(public), public);
        assert_eq!(redactor.apply("/srv/acme/libcudnn.so.9: gone"), "[hidden]/libcudnn.so.9: gone");
    }

    #[test]
    fn every_kind_of_space_sets_a_secret_apart() {
        let redactor = Redactor::new([]);
        for space in ('\0'..=char::MAX).filter(|c| c.is_whitespace()) {
            for private in ["/home/someone/train.py", "https://example.org/x", &format!("token{space}= {space} abc")] {
                let text = format!("at{space}{private}{space}again");
                assert_eq!(redactor.apply(&text), format!("at{space}[hidden]{space}again"), "{text:?}");
            }
        }
    }
}
