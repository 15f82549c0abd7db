//! The words without which a regular expression cannot match. They spare the slow matcher nearly every line.

use std::cmp::Reverse;

use regex_syntax::ast::parse::Parser;
use regex_syntax::ast::{Ast, ClassSet, ClassSetItem, RepetitionKind, RepetitionRange};

use super::words::SHORTEST;

/// Alternatives, with their ASCII letters in lower case.
pub type Texts = Vec<String>;

/// Alternatives in a row multiply.
const MOST_TEXTS: usize = 256;

/// Every match has one text of each set. The set with the longest texts comes first.
pub fn of(pattern: &str) -> Vec<Texts> {
    Parser::new().parse(pattern).map_or_else(|_| Vec::new(), |pattern| required(&pattern))
}

fn required(pattern: &Ast) -> Vec<Texts> {
    use RepetitionRange::{AtLeast, Bounded, Exactly};
    let mut sets = match pattern {
        Ast::Group(group) => required(&group.ast),
        Ast::Repetition(repeated) => match repeated.op.kind {
            RepetitionKind::OneOrMore | RepetitionKind::Range(Exactly(1..) | AtLeast(1..) | Bounded(1.., _)) => {
                required(&repeated.ast)
            }
            _ => Vec::new(),
        },
        Ast::Alternation(branches) => {
            let best: Option<Vec<_>> = branches.asts.iter().map(|it| required(it).into_iter().next()).collect();
            Vec::from_iter(best.map(|all| all.concat()))
        }
        Ast::Concat(parts) => {
            let runs = parts.asts.split(|part| texts(part).is_none()).filter_map(joined);
            runs.chain(parts.asts.iter().flat_map(required)).collect()
        }
        _ => Vec::new(),
    };
    let shortest = |texts: &Texts| texts.iter().map(String::len).min();
    sets.retain(|texts| shortest(texts) >= Some(SHORTEST));
    sets.sort_by_key(|texts| Reverse(shortest(texts)));
    sets
}

/// All that the pattern matches, if that is little.
fn texts(pattern: &Ast) -> Option<Texts> {
    let letter = |c: char| vec![c.to_ascii_lowercase().into()];
    match pattern {
        Ast::Literal(literal) => Some(letter(literal.c)),
        Ast::Group(group) => texts(&group.ast),
        Ast::Alternation(branches) => Some(branches.asts.iter().map(texts).collect::<Option<Vec<_>>>()?.concat()),
        Ast::Concat(parts) => joined(&parts.asts),
        // One letter in both cases, as in `[Ee]rror`.
        Ast::ClassBracketed(class) if !class.negated => {
            let ClassSet::Item(ClassSetItem::Union(members)) = &class.kind else { return None };
            let [ClassSetItem::Literal(one), ClassSetItem::Literal(other)] = &members.items[..] else { return None };
            one.c.eq_ignore_ascii_case(&other.c).then(|| letter(one.c))
        }
        _ => None,
    }
}

fn joined(parts: &[Ast]) -> Option<Texts> {
    parts.iter().try_fold(vec![String::new()], |starts, part| {
        let ends = texts(part).filter(|ends| starts.len() * ends.len() <= MOST_TEXTS)?;
        Some(starts.iter().flat_map(|start| ends.iter().map(move |end| format!("{start}{end}"))).collect())
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_words_that_every_match_has_are_found_and_the_longest_come_first() {
        for (pattern, expected) in [
            (r"no (CUDA|ROCm) device", "no cuda device,no rocm device + cuda,rocm"),
            (r"(?i)Disk\s+full up", "full up + disk"),
            (r"a(first|the second)b|third\d", "afirstb,athe secondb,third"),
            (r"one(optional words)?", "one"),
            (r"[Oo]ut of (memory){1,2}", "out of  + memory"),
            (r"(a long word){0,2}[^Ee]nding", "nding"),
            (r"word|\d+", ""),
        ] {
            assert_eq!(Vec::from_iter(of(pattern).iter().map(|set| set.join(","))).join(" + "), expected, "{pattern}");
        }
    }

    proptest! {
        #[test]
        fn no_line_that_the_matcher_takes_lacks_them(
            pattern in r"(\(\?[ix]\))?((abA|b|é| |\[aA\]|\[\^aA\]|\\b|\.|\(aba\|b(ab)?\)|\(\?i:Bab\))(\?|\+|\{0,2\}|\{2\}|\|||||)){1,4}",
            lines in prop::collection::vec("(abA|aba|bab|BAB|a|A|b|é| ){0,8}", 50),
        ) {
            let (matcher, sets) = (regex_lite::Regex::new(&pattern), of(&pattern));
            for line in lines.iter().filter(|line| matcher.as_ref().is_ok_and(|it| it.is_match(line))) {
                let line = line.to_ascii_lowercase();
                prop_assert!(sets.iter().all(|set| set.iter().any(|text| line.contains(text))), "{line}");
            }
        }
    }
}
