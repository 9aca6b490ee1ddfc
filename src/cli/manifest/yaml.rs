//! Reads YAML by kubectl's rules, which are not those of any one version of YAML.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;
use serde_saphyr::granit_parser::{
    Event, Options, Parser, ScalarStyle, StrInput, StructureStyle, Tag, options,
};

use super::scalar;
use super::tree::{Budget, Content, Entry, Node, Unreadable};

const INVALID: &str = "is not valid YAML";

#[derive(Clone, Copy, PartialEq)]
pub enum Syntax {
    Yaml,
    /// Text that is known to be well-formed JSON.
    Json,
}

/// Reads one document, which starts after so many lines of its file.
pub fn read(
    text: &str,
    lines_before: usize,
    syntax: Syntax,
    budget: &mut Budget,
) -> Result<Node, Unreadable> {
    if let Some(at) = text.find(|letter: char| letter.is_control() && !"\t\n\r\u{85}".contains(letter)) {
        let line = lines_before + text[..at].split('\n').count();
        let fix = "remove it, or escape it in double quotes";
        return Err(Unreadable::new(line, format!("holds a control character: {fix}")));
    }
    let options = match syntax {
        Syntax::Yaml => Options::default(),
        // JSON allows longer keys. The budget limits its nesting.
        Syntax::Json => options! { simple_key_max_lookahead: 128 << 10, flow_nesting_limit: usize::MAX },
    };
    let parser = Parser::new_from_str_with_options(text, options);
    let mut reader = Reader { parser, syntax, lines_before, anchors: HashMap::new(), budget };
    let mut next = || {
        reader.node(0, StructureStyle::Block).map_err(|error| explain_whitespace(error, text, lines_before))
    };
    let root = next()?;
    if let Some(extra) = next()? {
        return Err(Unreadable::new(extra.line, "kubectl would ignore this document: put `---` before it"));
    }
    Ok(root.unwrap_or_else(|| Node::new(lines_before + 1, Content::Scalar(Value::Null, String::new()))))
}

/// Names the cause of a syntax error where it cannot be seen. The parser may blame the line beside it.
fn explain_whitespace(error: Unreadable, text: &str, lines_before: usize) -> Unreadable {
    let lines = (lines_before + 1..).zip(text.lines());
    let mut near =
        lines.filter(|(number, _)| error.message.starts_with(INVALID) && error.line.abs_diff(*number) <= 1);
    let blamed = near.find_map(|(number, line)| {
        if line.trim_start_matches(' ').starts_with('\t') {
            return Some(Unreadable::new(number, "is indented with a tab: use spaces"));
        }
        line.contains('\u{a0}').then(|| Unreadable::new(number, "holds a no-break space: type a plain one"))
    });
    blamed.unwrap_or(error)
}

struct Reader<'a> {
    parser: Parser<'a, StrInput<'a>>,
    syntax: Syntax,
    lines_before: usize,
    anchors: HashMap<usize, Node>,
    budget: &'a mut Budget,
}

impl Reader<'_> {
    /// The next node, or `None` at the end of the collection that it would be in.
    fn node(&mut self, depth: usize, within: StructureStyle) -> Result<Option<Node>, Unreadable> {
        while let Some(next) = self.parser.next_event() {
            let (event, span) = next.map_err(|error| {
                let message = format!("{INVALID}: {}", error.info());
                Unreadable::new(self.lines_before + error.marker().line(), message)
            })?;
            let line = self.lines_before + span.start.line();
            let (anchor, content) = match event {
                Event::SequenceEnd | Event::MappingEnd | Event::StreamEnd => break,
                Event::Alias(anchor) => {
                    let node = self.anchors.get(&anchor);
                    let node =
                        node.ok_or_else(|| Unreadable::new(line, "an alias cannot be in its own anchor"))?;
                    self.budget.spend_again(line, depth, node)?;
                    return Ok(Some(node.clone()));
                }
                // YAML would read it as text.
                Event::Scalar(text, ScalarStyle::Plain, ..)
                    if self.syntax == Syntax::Json && text.parse().is_ok_and(f64::is_infinite) =>
                {
                    return Err(Unreadable::new(line, "is not valid JSON: number out of range"));
                }
                Event::Scalar(text, style, anchor, tag) => {
                    self.budget.spend(line, depth, text.len())?;
                    let content = word(&text, style, tag.as_deref(), within);
                    (anchor, content.map_err(|message| Unreadable::new(line, message))?)
                }
                Event::SequenceStart(style, anchor, _) => {
                    self.budget.spend(line, depth, 0)?;
                    let items = std::iter::from_fn(|| self.node(depth + 1, style).transpose());
                    (anchor, Content::List(items.collect::<Result<_, _>>()?))
                }
                Event::MappingStart(style, anchor, _) => {
                    self.budget.spend(line, depth, 0)?;
                    (anchor, Content::Map(self.entries(depth + 1, style)?))
                }
                _ => continue,
            };
            let node = Node::new(line, content);
            if anchor != 0 {
                self.anchors.insert(anchor, node.clone());
            }
            return Ok(Some(node));
        }
        Ok(None)
    }

    fn entries(
        &mut self,
        depth: usize,
        style: StructureStyle,
    ) -> Result<BTreeMap<String, Entry>, Unreadable> {
        let mut entries = BTreeMap::<String, Entry>::new();
        let mut own = BTreeSet::new();
        while let Some(key) = self.node(depth, style)?
            && let Some(value) = self.node(depth, style)?
        {
            let (name, mut warning) = match &*key.content {
                Content::Scalar(_, spelling) if spelling == "<<" => {
                    for (name, mut entry) in merged(&value, key.line)? {
                        if own.contains(&name)
                            && let Some(lost) = entries.get(&name)
                        {
                            let warning = format!(
                                "kubectl lets the `<<` on line {} replace it: put `<<` first",
                                key.line
                            );
                            entry.line = lost.line;
                            entry.warning = Some(warning);
                        }
                        entries.insert(name, entry);
                    }
                    continue;
                }
                Content::Scalar(Value::String(name), _) => (name.clone(), None),
                Content::Scalar(resolved, spelling) if !resolved.is_null() => {
                    let name = scalar::key(spelling, resolved);
                    let warning = format!("kubectl reads the key {spelling} as {name}: put it in quotes");
                    (name.clone(), (name != *spelling).then_some(warning))
                }
                _ => {
                    let message = "a key must be text: put it in quotes, or fill in the template";
                    return Err(Unreadable::new(key.line, message));
                }
            };
            if !own.insert(name.clone()) {
                warning = entries.get(&name).map(|earlier| {
                    format!(
                        "is also set on line {}, and kubectl keeps only the last: remove one",
                        earlier.line
                    )
                });
            } else if style == StructureStyle::Flow && is_stray(&name, &value) {
                warning =
                    Some("is read as a key with no value: put a space after `:`, and quote a `,`".into());
            }
            let letter = match &*key.content {
                Content::Scalar(Value::Bool(_), spelling) => spelling.parse().ok(),
                _ => None,
            };
            entries.insert(name, Entry { line: key.line, value, warning, letter });
        }
        Ok(entries)
    }
}

/// What `{lr:0.1}` and `{layers: 64,128}` leave behind.
fn is_stray(key: &str, value: &Node) -> bool {
    let is_absent = matches!(&*value.content, Content::Scalar(Value::Null, spelling) if spelling != "null");
    is_absent && (key.contains([':', '=']) || key.parse::<f64>().is_ok())
}

/// The entries that `<<` brings in. Of several maps, the first wins.
fn merged(value: &Node, line: usize) -> Result<BTreeMap<String, Entry>, Unreadable> {
    let maps = if let Content::List(items) = &*value.content { items } else { std::slice::from_ref(value) };
    let mut all = BTreeMap::new();
    for map in maps.iter().rev() {
        let Content::Map(entries) = &*map.content else {
            return Err(Unreadable::new(line, "`<<` takes a map or a list of maps"));
        };
        all.extend(entries.clone());
    }
    Ok(all)
}

fn word(
    text: &str,
    style: ScalarStyle,
    tag: Option<&Tag>,
    within: StructureStyle,
) -> Result<Content, String> {
    let plain = style == ScalarStyle::Plain;
    if plain && within == StructureStyle::Flow && (text.contains('?') || text.starts_with(':')) {
        return Err(
            "kubectl cannot read a `?` or a leading `:` between brackets: put the word in quotes".into()
        );
    }
    let value =
        match tag.map(|tag| tag.suffix_in_namespace("tag:yaml.org,2002:").unwrap_or_default()).as_deref() {
            None if plain => scalar::resolve(text)?,
            Some(kind @ ("int" | "float" | "bool" | "null")) => match (kind, scalar::resolve(text)?) {
                ("int" | "float", value @ Value::Number(_))
                | ("bool", value @ Value::Bool(_))
                | ("null", value @ Value::Null) => value,
                _ => return Err(format!("the value is not a !!{kind}: remove the tag")),
            },
            Some("binary") => {
                let bytes = BASE64_STANDARD.decode(text.replace(['\n', ' '], ""));
                String::from_utf8_lossy(&bytes.map_err(|_| "the value is not base64: remove the tag")?).into()
            }
            _ => text.into(),
        };
    let spelt = !value.is_string() || (plain && text == "<<");
    Ok(Content::Scalar(value, if spelt { text.into() } else { String::new() }))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;
    use crate::cli::manifest::documents::read as documents;

    fn json(text: &str) -> Value {
        read(text, 0, Syntax::Yaml, &mut Budget::default()).unwrap().json()
    }

    #[test]
    fn a_merge_replaces_what_came_before_it_and_the_first_map_wins() {
        let maps = "b: &b {a: 1}\nd: &d {a: 5, e: 5}\n";
        for (merge, expected) in [
            ("{a: 2, <<: *b}", json!({"a": 1})),
            ("{<<: *b, a: 2}", json!({"a": 2})),
            ("{<<: [*b, *d]}", json!({"a": 1, "e": 5})),
            ("{'<<': *b}", json!({"<<": {"a": 1}})),
        ] {
            assert_eq!(json(&format!("{maps}v: {merge}"))["v"], expected, "{merge}");
        }
    }

    #[test]
    fn tags_decide_the_type() {
        assert_eq!(
            json("[!!str 1, !!int '3', !!float 3, !mine 12, !!binary aGk=]"),
            json!(["1", 3, 3, "12", "hi"])
        );
    }

    #[test]
    fn a_field_is_found_by_its_path_or_its_nearest_ancestor() {
        let text = "# one\n---\nspec:\n  env:\n  - name: A\n  - name: B\n    value: x\n  a.b/c:\n    d: 1\n";
        let root = documents(text).pop().unwrap().unwrap();
        let fields =
            ["spec.env[1].value", "spec.env[1].other", "spec.env[7]", "spec.a.b/c.d", "spec.image", "x"];
        assert_eq!(fields.map(|field| root.line_of(field)), [7, 6, 4, 9, 3, 3]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 500, ..ProptestConfig::default() })]

        #[test]
        fn the_yaml_that_muster_writes_reads_back(
            text in "[-+._0-9exXob:]{0,6}|[yYnN~]|on|Off|<<|=|[ a#:'\"\\\\\n\r\t\u{1b}\u{85}\u{2028}\u{feff}é😀-]{0,200}"
        ) {
            let value = json!({"list": [text], "map": {text.clone(): text}});
            let written = crate::cli::output::yaml(&value).unwrap();
            prop_assert_eq!(documents(&written).pop().unwrap().unwrap().json(), value);
        }

        #[test]
        fn no_text_causes_a_panic(text in "(---|<<|[&*]a|!!int|[\\[\\]{}:,?|>'\"#%\n é1-]){0,30}") {
            for root in documents(&text).into_iter().flatten() {
                root.add_warnings("spec.hyperparameters", &[], &mut Vec::new());
                prop_assert!(root.line_of(&text) >= 1);
            }
        }
    }
}
