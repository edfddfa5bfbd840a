//! The shape of the source: no circle of imports, and one table of what ferry interposes.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use ferry::ompi::interposed::TABLE;
use proc_macro2::{Delimiter, TokenStream, TokenTree};

use crate::harness::build::repository;

/// Each module's path from the crate's root, such as `mca::coll`, and its text. The root's path is empty.
type Sources = BTreeMap<String, String>;
type Graph = BTreeMap<String, BTreeSet<String>>;

fn module_of(file: &str) -> String {
    file.trim_end_matches(".rs").trim_end_matches("/mod").replace('/', "::")
}

fn library_sources() -> Sources {
    let (root, mut sources) = (repository().join("src"), Sources::new());
    let mut paths = vec![root.clone()];
    while let Some(path) = paths.pop() {
        let name = path.strip_prefix(&root).unwrap().to_str().unwrap();
        if path.is_dir() && name != "bin" {
            paths.extend(fs::read_dir(&path).unwrap().map(|entry| entry.unwrap().path()));
        } else if name.ends_with(".rs") {
            let module = if name == "lib.rs" { String::new() } else { module_of(name) };
            sources.insert(module, fs::read_to_string(&path).unwrap());
        }
    }
    sources
}

/// Every path in the tokens, with `a::{b, c}` spelled out. `depth` counts the inline modules around them, whose `super`s
/// stay within the file.
fn collect_paths(tokens: TokenStream, prefix: &[String], depth: usize, paths: &mut Vec<Vec<String>>) {
    let tokens: Vec<_> = tokens.into_iter().collect();
    let is = |index: Option<usize>, text: &str| {
        let token = index.and_then(|index| tokens.get(index));
        token.is_some_and(|token| !matches!(token, TokenTree::Group(_)) && token.to_string() == text)
    };
    let mut path = prefix.to_vec();
    for (index, token) in tokens.iter().enumerate() {
        let continues = is(index.checked_sub(1), ":") && is(index.checked_sub(2), ":");
        if matches!(token, TokenTree::Ident(_) | TokenTree::Group(_)) && !continues {
            path = prefix.to_vec();
        }
        match token {
            TokenTree::Ident(word) => {
                path.push(word.to_string());
                if path.len() > 1 {
                    let inner = path.iter().take(depth).take_while(|word| *word == "super").count();
                    paths.push(path[inner..].to_vec());
                }
            }
            TokenTree::Group(group) if continues && group.delimiter() == Delimiter::Brace => {
                collect_paths(group.stream(), &path, depth, paths);
            }
            TokenTree::Group(group) => {
                collect_paths(group.stream(), prefix, depth + usize::from(is(index.checked_sub(2), "mod")), paths);
            }
            _ => {}
        }
    }
    // `a::b::c` names something in `a::b`, and so does not import `a` itself.
    paths.dedup_by(|longer, shorter| longer.starts_with(shorter).then(|| shorter.clone_from(longer)).is_some());
}

/// The files that a file refers to. Declaring a module with `mod` does not count.
fn imports(sources: &Sources, module: &str) -> BTreeSet<String> {
    let own: Vec<String> = module.split("::").filter(|word| !word.is_empty()).map(String::from).collect();
    let mut paths = Vec::new();
    collect_paths(sources[module].parse().unwrap(), &[], 0, &mut paths);
    let mut names = BTreeMap::from([("crate".to_owned(), Vec::new()), ("self".to_owned(), own.clone())]);
    let mut imported = BTreeSet::new();
    // Twice, since a name may be used above its import.
    for path in paths.iter().chain(&paths).filter(|path| !path.is_empty()) {
        let (mut full, rest) = match names.get(&path[0]) {
            Some(start) => (start.clone(), &path[1..]),
            None if path[0] == "super" || sources.contains_key(&[&own, &path[..1]].concat().join("::")) => {
                (own.clone(), &path[..])
            }
            None => continue,
        };
        for word in rest.iter().filter(|word| *word != "self") {
            if word == "super" { drop(full.pop()) } else { full.push(word.clone()) }
        }
        if let Some(name) = full.last().filter(|_| sources.contains_key(&full.join("::"))) {
            names.insert(name.clone(), full.clone());
        }
        let file = (1..=full.len()).rev().map(|words| full[..words].join("::")).find(|file| sources.contains_key(file));
        // An exported macro is named at the root.
        let exporter = || {
            let definition = format!("#[macro_export]\nmacro_rules! {} ", full.first()?);
            sources.iter().find_map(|(file, text)| text.contains(&definition).then(|| file.clone()))
        };
        imported.extend(file.or_else(exporter));
    }
    imported
}

/// The imports between the nodes that `node_of` puts files in.
fn graph(sources: &Sources, node_of: impl Fn(&str) -> Option<&str>) -> Graph {
    let mut graph = Graph::new();
    for (module, from) in sources.keys().filter_map(|module| Some((module, node_of(module)?))) {
        let imported = imports(sources, module);
        let targets = imported.iter().filter_map(|file| node_of(file)).filter(|to| *to != from);
        graph.entry(from.into()).or_default().extend(targets.map(String::from));
    }
    graph
}

fn find_circle(mut graph: Graph) -> Option<String> {
    while let Some(leaf) = graph.iter().find_map(|(node, targets)| targets.is_empty().then(|| node.clone())) {
        graph.remove(&leaf);
        graph.values_mut().for_each(|targets| _ = targets.remove(&leaf));
    }
    // Every node that is left leads on to another.
    let mut walk = vec![graph.keys().next()?.as_str()];
    loop {
        let next = graph[*walk.last()?].first()?.as_str();
        let start = walk.iter().position(|node| *node == next);
        walk.push(next);
        if let Some(start) = start {
            return Some(walk[start..].join(" -> "));
        }
    }
}

#[test]
fn the_top_level_modules_import_one_way() {
    emulator_only!();
    assert_eq!(find_circle(graph(&library_sources(), |module| module.split("::").next())), None);
}

#[test]
fn the_files_of_mca_import_one_way() {
    emulator_only!();
    let graph = graph(&library_sources(), |module| (module.split("::").next() == Some("mca")).then_some(module));
    assert!(graph.values().any(|targets| !targets.is_empty()), "src/mca was not found");
    assert_eq!(find_circle(graph), None);
}

#[test]
fn a_circle_is_found_however_it_is_written() {
    let circle_with = |text: &str| {
        let files = [("a", ""), ("a::b", "use crate::c::Thing;"), ("c", text), ("d", "")];
        let sources = files.into_iter().map(|(module, text)| (module.into(), text.into())).collect();
        find_circle(graph(&sources, |module| Some(module)))
    };
    for text in [
        "use crate::a::b;",
        "use super::{d, a::{self, b::*}};",
        "fn f() { a::b::g::<u8>() } use crate::a;",
        "mod tests { use super::super::a::b::Item; }",
        "macro_rules! m { () => { $crate::a::b::g() } }",
    ] {
        assert_eq!(circle_with(text).as_deref(), Some("a::b -> c -> a::b"), "{text}");
    }
    for text in ["use crate::a::Item;", "// crate::a::b\nconst T: &str = \"crate::a::b\";", "use std::a::b;"] {
        assert_eq!(circle_with(text), None, "{text}");
    }
}

#[test]
fn the_docs_show_what_is_interposed() {
    emulator_only!();
    let row = |([what, when, why], files): &([&str; 3], &[&str])| {
        format!("| {what} | {when} | {why} | `{}` |\n", files.join("`, `"))
    };
    let rows: String = TABLE.iter().map(row).collect();
    let table = format!("| What | When | Why | In `src/` |\n|---|---|---|---|\n{rows}");
    let page = fs::read_to_string(repository().join("docs/architecture.md")).unwrap();
    let shown = page.lines().skip_while(|line| !line.starts_with("| What | When |"));
    let shown: String = shown.take_while(|line| line.starts_with('|')).map(|line| format!("{line}\n")).collect();
    assert!(shown == table, "docs/architecture.md should have this table:\n{table}");
}

#[test]
fn every_file_that_interposes_is_in_the_table() {
    emulator_only!();
    let sources = library_sources();
    let listed: BTreeSet<_> = TABLE.iter().flat_map(|(_, files)| *files).map(|file| module_of(file)).collect();
    for module in &listed {
        assert!(sources.contains_key(module), "the table names {module}, which does not exist");
    }
    // ferry.h's functions are ferry's own, and `object` only takes the names of subclasses.
    let others = sources.iter().filter(|(module, _)| !listed.contains(*module) && !module.starts_with("api"));
    for (module, text) in others.filter(|(module, _)| *module != "ompi::object") {
        let exports = text.contains("no_mangle") || text.contains("export_name");
        assert!(!exports && !imports(&sources, module).contains("ompi::interposed"), "the table lacks {module}");
    }
}
