//! How the walk places the nodes of attention and its gradient, which were recognised before it began.

use rexla_ir::{NodeId, Op};

use super::group::{Form, Group};
use super::{Fuser, Use};

impl Fuser<'_> {
    /// Where a group of several results computes the node as one of them. The last result of a chain
    /// opens its group.
    pub(super) fn as_result(&mut self, id: NodeId) -> Option<Use> {
        if let Some(sum) = self.found.statistics.get(&id) {
            let group = *self.attention_groups.get(sum)?;
            return Some((group, self.groups[group].add_statistic(self.graph, id)));
        }
        let chain = *self.chain_of.get(&id)?;
        let group = *self.chain_groups[chain].get_or_insert_with(|| {
            let chain = &self.found.chains[chain];
            let is_recomputed = |id| self.found.recomputed.get(&id) == Some(&chain.scores);
            self.groups.push(Group::for_chain(self.graph, chain, is_recomputed));
            self.groups.len() - 1
        });
        self.groups[group].results().find(|it| it.0 == id).map(|(_, access)| (group, access))
    }

    /// Whether the node is scores or work on them, and its use is in a kernel for those.
    pub(super) fn recomputes(&self, id: NodeId, (group, _): Use) -> bool {
        let group = &self.groups[group];
        let scores = match group.form {
            Form::Chain => Some(self.found.chains[self.chain_of[&group.root]].scores),
            _ => group.attention.map(|found| found.scores),
        };
        scores.is_some() && self.found.recomputed.get(&id) == scores.as_ref()
    }

    /// Whether the node is one of the sums of the chain that uses it, or a transpose on its way out.
    pub(super) fn leads_to_a_result(&self, mut id: NodeId, (group, _): Use) -> bool {
        let group = &self.groups[group];
        group.form == Form::Chain && {
            while matches!(self.graph.node(id).op, Op::Transpose(_)) {
                id = self.graph.node(id).args[0];
            }
            let chain = &self.found.chains[self.chain_of[&group.root]];
            chain.results.iter().any(|&(_, source)| source == id)
        }
    }
}
