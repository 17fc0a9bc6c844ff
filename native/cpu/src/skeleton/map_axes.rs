//! Changes of a map's axes that give it full tiles and strided loads.

use rexla_ir::index::AxisSet;
use rexla_ir::kernel::{Axis, Reindexing, Role, Scalar};
use rexla_ir::{Atom, Bound, Index, Kernel};

use super::config::Config;
use super::layout::Traffic;
use crate::tile::TILE_ELEMENTS;

/// A smaller map would not make up for setting up tables. Guessed.
const MIN_MERGED_ELEMENTS: usize = 2 * TILE_ELEMENTS;

/// A phase of fewer elements would not make up for its own tile program. Guessed.
const MIN_PHASE_ELEMENTS: usize = 96;

/// The most elements along an axis that is merged from short ones. Guessed: each index has a table of
/// that length, which a launch has to fill first.
const MAX_MERGED_EXTENT: i64 = 256;

/// The most phases, and the most values that their copies of the body may add up to. Guessed.
const MAX_PHASES: usize = 16;
const MAX_PHASED_VALUES: usize = 1024;

/// Rows this long are worth a copy each, so interior padding between them needs no phases. Guessed.
const MIN_COPIED_ROW: i64 = 32;

/// The longest last axis that gets a phase for each position. Guessed.
const MAX_UNROLLED_ROW: i64 = 4;

/// Kernels that together do what this one does. Interior padding has a bound on a remainder, which
/// must be tested for each element. Each phase of that axis is either all padding or a strided load.
pub(super) fn split_phases(kernel: &Kernel, config: Config) -> Vec<Kernel> {
    let mut phases = vec![kernel.clone()];
    let most =
        MAX_PHASES.min(kernel.extent(Role::Outer) as usize / config.sized(MIN_PHASE_ELEMENTS));
    for (axis, &Axis { extent, .. }) in kernel.axes.iter().enumerate().rev() {
        let is_last = axis + 1 == kernel.axes.len();
        if !is_last && kernel.axes.last().is_some_and(|last| last.extent >= MIN_COPIED_ROW) {
            break;
        }
        let Some(step) = period(kernel, axis) else { continue };
        // An axis keeps at least two elements, or else goes, with a phase for each position.
        let step = if extent < 2 * step { extent } else { step };
        let count = phases.len().saturating_mul(step as usize);
        if count > most || count * kernel.values.len() > MAX_PHASED_VALUES {
            continue;
        }
        let phase = |whole: &Kernel, first: i64| {
            let (mut phase, length) = (whole.clone(), (extent - first + step - 1) / step);
            let reindexing = if step == extent {
                Reindexing::fixing(&whole.axes, axis, first)
            } else {
                Reindexing::slicing(&whole.axes, axis, [first, step, length])
            };
            reindexing.apply_to(&mut phase);
            phase
        };
        phases =
            phases.iter().flat_map(|it| (0..step).map(move |first| phase(it, first))).collect();
    }
    phases
}

/// The number of phases of `axis`, if it needs any: the divisor of a quotient or remainder along it
/// alone, or the extent of a short last axis that a bound cuts diagonally, or along which all
/// loads repeat. Those are what a remainder and a quotient become when fusion has split their axis.
fn period(kernel: &Kernel, axis: usize) -> Option<i64> {
    let (extent, alone) = (kernel.axes[axis].extent, AxisSet::of(axis));
    let is_last = axis + 1 == kernel.axes.len();
    let divisor = |index: &Index| {
        index.terms().iter().find_map(|(atom, _)| match atom {
            Atom::Div(inner, divisor) | Atom::Mod(inner, divisor) if inner.axes() == alone => {
                Some(*divisor)
            }
            _ => None,
        })
    };
    let mut bounds = kernel.values.iter().flat_map(|value| match &value.scalar {
        Scalar::Load { bounds, .. } | Scalar::Within(bounds) => &bounds[..],
        _ => &[],
    });
    let is_short = is_last && extent <= MAX_UNROLLED_ROW;
    if is_short && axis > 0 && !kernel.load_indices().any(|index| index.axes().contains(axis)) {
        return Some(extent);
    }
    let of_bounds = bounds.find_map(|Bound { index, .. }| {
        let is_diagonal = index.axes().contains(axis) && index.axes() != alone;
        divisor(index).or((is_short && is_diagonal).then_some(extent))
    });
    // With no bound, a table serves, unless each tile would need its own.
    let is_long = is_last && extent as usize > TILE_ELEMENTS;
    of_bounds.or_else(|| kernel.indices().filter(|_| is_long).find_map(divisor))
}

/// Where no two axes fill a tile, makes the last axes one (loop coalescing). An index that is not
/// linear in that axis becomes a table, which all tiles share.
pub(super) fn merge_short_axes(kernel: &mut Kernel, config: Config) {
    if (kernel.extent(Role::Outer) as usize) < config.sized(MIN_MERGED_ELEMENTS) {
        return;
    }
    let (traffic, elements) = (Traffic::new(kernel), config.sized(TILE_ELEMENTS));
    if !traffic.is_badly_filled(traffic.map_shape(elements), elements) {
        return;
    }
    let dims: Vec<i64> = kernel.axes.iter().map(|axis| axis.extent).collect();
    let extent_from = |first: usize| dims[first..].iter().product::<i64>();
    let Some(first) = (1..dims.len() - 1).find(|&it| extent_from(it) <= MAX_MERGED_EXTENT) else {
        return;
    };
    let positions = Index::axis(first, extent_from(first)).delinearize(&dims[first..]);
    kernel.axes.truncate(first);
    kernel.axes.push(Axis { extent: extent_from(first), role: Role::Outer });
    let in_values = kernel.values.iter_mut().flat_map(|value| value.scalar.indices_mut());
    for index in in_values.chain(kernel.stores.iter_mut().map(|store| &mut store.index)) {
        *index = index.substitute(&|atom| match *atom {
            Atom::Axis { axis, .. } if axis >= first => positions[axis - first].clone(),
            _ => atom.clone().into(),
        });
    }
}

#[cfg(test)]
mod tests {
    use rexla_host::Level;
    use rexla_runtime::Target;

    use super::*;
    use crate::skeleton::map::Map;

    fn kernel(dims: &str, body: &str) -> Kernel {
        let text =
            format!("graph main(%x: f32[{dims}], %fill: f32[]) {{\n%y = {body}\nreturn %y\n}}");
        let module = rexla_ir::syntax::parse(&text).unwrap();
        Kernel::clone(&rexla_compile::compile(&module, &Target::CPU).unwrap().kernels[0].kernel)
    }

    fn config() -> Config {
        Config { level: Level::best(), threads: 1, shrink: 1 }
    }

    #[test]
    fn short_axes_do_not_make_tiles_small() {
        for (dims, axes) in [
            ("23,2,64,5", "0,3,2,1"),
            ("3,5000,2", "2,1,0"),
            ("502,3,7", "0,2,1"),
            ("3,4,4,4,4,2,2,2", "1,2,6,0,4,7,5,3"),
        ] {
            let kernel = kernel(dims, &format!("transpose %x axes=[{axes}]"));
            let tasks = Map::new(&kernel, config()).tasks();
            assert!(kernel.extent(Role::Outer) as usize / tasks >= 128, "{dims}");
        }
    }

    #[test]
    fn each_phase_of_interior_padding_is_strided() {
        let kernel = kernel("300,7", "pad %x, %fill low=[1,-1] high=[0,2] interior=[2,1]");
        let phases = split_phases(&kernel, config());
        let points = phases.iter().map(|phase| phase.extent(Role::Outer));
        assert_eq!((phases.len(), points.sum()), (6, kernel.extent(Role::Outer)));
        let is_strided = |index: &Index| (0..2).all(|axis| index.stride(axis).is_some());
        assert!(phases.iter().flat_map(Kernel::indices).all(is_strided));
    }
}
