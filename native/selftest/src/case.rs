//! One program, how its inputs are filled, and how far its results may be from the CPU's.

use std::sync::Arc;

use rexla_ir::Module;
use rexla_runtime::Result;

use crate::compare::Tolerance;
use crate::data::Fill;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Size {
    /// No large case, and tiny measurements. The simulator can afford this.
    Quick,
    Full,
}

/// Launches that do not fuse, which make any program long enough to be replayed as a graph.
const BALLAST: &str = "%ballast1 = scan %ballast op=sum axis=0
    %ballast2 = scan %ballast1 op=sum axis=0
    %ballast3 = scan %ballast2 op=sum axis=0
    %ballast4 = scan %ballast3 op=sum axis=0";

#[derive(Clone, Debug)]
pub struct Case {
    parameters: String,
    statements: Vec<String>,
    /// Graphs that the statements name.
    subgraphs: String,
    /// One for each parameter. The last also serves those after it.
    fills: Vec<Fill>,
    pub(crate) tolerance: Tolerance,
    pub is_large: bool,
}

impl Case {
    /// Any inputs, and the CPU's bits. Statements end in `;` or a line's end, and those whose names
    /// start with `%y` are the results.
    pub(crate) fn bitwise(parameters: impl Into<String>, statements: &str) -> Self {
        let statements = statements.split([';', '\n']).map(str::trim).filter(|it| !it.is_empty());
        Self {
            parameters: parameters.into(),
            statements: statements.map(Into::into).collect(),
            subgraphs: String::new(),
            fills: vec![Fill::Any],
            tolerance: Tolerance::Bits,
            is_large: false,
        }
    }

    /// For sums. Inputs have so few `digits` that no order of adding rounds, so results must be equal.
    pub(crate) fn exact(parameters: impl Into<String>, statements: &str, digits: &[u32]) -> Self {
        let fills = digits.iter().map(|&digits| Fill::Digits(digits)).collect();
        Self { fills, tolerance: Tolerance::Absolute(0.0), ..Self::bitwise(parameters, statements) }
    }

    pub(crate) fn filled(self, fills: &[Fill]) -> Self {
        Self { fills: fills.into(), ..self }
    }

    pub(crate) fn within(self, tolerance: Tolerance) -> Self {
        Self { tolerance, ..self }
    }

    pub(crate) fn calling(self, subgraphs: &str) -> Self {
        Self { subgraphs: subgraphs.into(), ..self }
    }

    /// Marks a case that is sized to get the schedule of real workloads.
    pub(crate) fn large(self) -> Self {
        Self { is_large: true, ..self }
    }

    /// The types of its parameters.
    pub fn name(&self) -> String {
        let types: Vec<_> = self.parameters.split(' ').filter(|it| it.contains('[')).collect();
        format!("({})", types.join(" "))
    }

    pub(crate) fn fill(&self, parameter: usize) -> Fill {
        self.fills[parameter.min(self.fills.len() - 1)]
    }

    /// The statement of each result.
    pub(crate) fn results(&self) -> impl Iterator<Item = &str> {
        self.statements.iter().map(String::as_str).filter(|it| it.starts_with("%y"))
    }

    pub(crate) fn module(&self) -> Result<Arc<Module>> {
        self.parse("", "", "")
    }

    /// The same with one more parameter and one more result, which come last.
    pub(crate) fn module_with_ballast(&self) -> Result<Arc<Module>> {
        self.parse(", %ballast: u32[8]", BALLAST, ", %ballast4")
    }

    fn parse(&self, parameter: &str, more: &str, result: &str) -> Result<Arc<Module>> {
        let Self { subgraphs, parameters, .. } = self;
        let results: Vec<_> = self.results().filter_map(|it| it.split(' ').next()).collect();
        let (statements, results) = (self.statements.join("\n"), results.join(", "));
        let text = format!(
            "{subgraphs}\ngraph main({parameters}{parameter}) {{\n{statements}\n{more}\n\
             return {results}{result}\n}}"
        );
        Ok(Arc::new(rexla_ir::syntax::parse(&text)?))
    }
}
