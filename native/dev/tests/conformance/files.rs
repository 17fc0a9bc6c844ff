//! The graphs in `graphs/`, or in the folder `REXLA_GRAPHS`: how each is fused, and its values.

use std::path::PathBuf;

use rexla_dev::data::Values;
use rexla_dev::evaluate::Element;
use rexla_dev::{Case, subjects};
use rexla_runtime::Target;

use crate::assert_none;

/// Checks each file's case and text.
fn for_each_file(check: impl Fn(&Case, &str) -> Result<(), String>) {
    let own = concat!(env!("CARGO_MANIFEST_DIR"), "/graphs");
    let folder = std::env::var_os("REXLA_GRAPHS").map_or(own.into(), PathBuf::from);
    let entries = folder.read_dir().unwrap_or_else(|error| panic!("{}: {error}", folder.display()));
    let mut paths: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "graph"));
    paths.sort();
    assert!(!paths.is_empty(), "{} has no .graph file", folder.display());
    assert_none(paths.iter().filter_map(|path| {
        let text = std::fs::read_to_string(path).unwrap();
        let result = Case::parse(&text, Values::Ordinary).and_then(|case| check(&case, &text));
        result.err().map(|error| format!("{}: {error}", path.display()))
    }));
}

#[test]
fn kernels_and_launches_are_as_stated() {
    for_each_file(|case, text| {
        for (prefix, target) in [("# cpu: ", Target::CPU), ("# gpu: ", Target::GPU)] {
            let Some(stated) = text.lines().find_map(|line| line.strip_prefix(prefix)) else {
                continue;
            };
            let plan = rexla_compile::compile(&case.module, &target).map_err(|error| error.0)?;
            let kernels = || plan.kernels.iter().map(|fused| &fused.kernel);
            let skeletons: Vec<_> = kernels().map(|kernel| kernel.skeleton.name()).collect();
            let launches: usize = plan.launches().iter().sum();
            let found = format!("kernels [{}], launches {launches}", skeletons.join(", "));
            if found != stated.trim() {
                let kernels: String = kernels().map(|kernel| format!("\n{kernel}")).collect();
                return Err(format!("{prefix}{found}, but the file states {stated}{kernels}"));
            }
        }
        Ok(())
    });
}

#[test]
fn values_agree_with_the_evaluator() {
    let subjects = subjects();
    for_each_file(|case, _| match case.check(&subjects)?.share(|x| *x == Element::Unknown) {
        share if share > 0.1 => {
            Err(format!("the evaluator cannot bound {share:.2} of the results"))
        }
        _ => Ok(()),
    });
}
