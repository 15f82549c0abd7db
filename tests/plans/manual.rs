//! The manual agrees with the product.

use std::fs;
use std::path::{Path, PathBuf};

use crate::support::{Run, Scratch, source};

const GENERATED: &str =
    "<!-- The rest of this page is generated from the rule table: UPDATE_DOCS=1 cargo test --test plans -->\n";

fn pages() -> Vec<(PathBuf, String)> {
    let docs = walkdir::WalkDir::new(source("docs")).into_iter().map(|entry| entry.unwrap().into_path());
    let pages = docs.filter(|path| path.is_file()).chain([source("README.md"), source("SECURITY.md")]);
    pages.map(|path| (path.clone(), fs::read_to_string(path).unwrap())).collect()
}

#[test]
fn the_rules_page_is_current() {
    let (path, listed) = (source("docs/rules.md"), Scratch::new().gpuhook().args(["rules", "--json"]).ok().json());
    let page = fs::read_to_string(&path).unwrap();
    let mut expected = format!("{}{GENERATED}", page.split_once(GENERATED).unwrap().0);
    for rule in listed["rules"].as_array().unwrap() {
        let text = |key: &str| rule[key].as_str().unwrap();
        expected += &format!("\n## {}\n\n", text("name"));
        if rule["on_by_default"] == false {
            expected += &format!("Off unless the configuration has `enable = [\"{}\"]`.\n\n", text("name"));
        }
        expected += &format!(
            "- **When:** {}\n- **Effect:** {}\n- **Cost:** {}\n",
            text("condition"),
            text("effect"),
            text("cost")
        );
    }
    if std::env::var_os("UPDATE_DOCS").is_some() {
        fs::write(&path, &expected).unwrap();
    }
    assert_eq!(fs::read_to_string(path).unwrap(), expected, "run: UPDATE_DOCS=1 cargo test --test plans");
}

#[test]
fn every_link_leads_to_a_file() {
    let mut links = 0;
    for (path, text) in pages() {
        let targets = text.split("](").skip(1).filter_map(|rest| rest.split([')', '#']).next());
        for target in targets.filter(|target| !target.is_empty() && !target.starts_with("http")) {
            assert!(path.with_file_name(target).exists(), "{} links to {target}", path.display());
            links += 1;
        }
    }
    assert!(links > 20);
}

#[test]
fn every_test_that_the_promises_name_exists() {
    let page = fs::read_to_string(source("docs/promises.md")).unwrap();
    let named: Vec<(&str, &str)> =
        page.split('`').skip(1).step_by(2).filter_map(|code| code.split_once(".rs::")).collect();
    assert!(named.len() > 20);
    for (file, test) in named {
        let code = fs::read_to_string(source("tests").join(Path::new(file).with_extension("rs"))).unwrap();
        assert!(code.contains(&format!("fn {test}(")), "tests/{file}.rs has no {test}");
    }
}

#[test]
fn the_configuration_pages_examples_are_valid() {
    let page = fs::read_to_string(source("docs/configuration.md")).unwrap();
    let examples: Vec<&str> = page.split("```toml\n").skip(1).filter_map(|rest| rest.split("```").next()).collect();
    assert!(examples.len() > 1);
    for example in examples {
        let scratch = Scratch::new();
        scratch.write("etc/config.toml", example);
        scratch.gpuhook().arg("rules").ok();
    }
}
