//! The typing rule of each tensor op: checks operands and attributes, and gives the result's type.
//!
//! Attributes come from outside, so their arithmetic saturates and the caller verifies the result.

use super::{Conv, Dot, Op, Padding, WindowScatter};
use crate::error::{Result, bail, ensure};
use crate::limits::MAX_ELEMENTS;
use crate::{CompareOp, DType, Dims, ReduceOp, TensorType, UnaryOp};

pub(super) fn result_type(op: &Op, args: &[&TensorType]) -> Result<TensorType> {
    let like = |a: &TensorType, dims: Dims| Ok(TensorType { dtype: a.dtype, dims });
    match (op, args) {
        (Op::Const(ty, bytes), []) => {
            ty.verify()?;
            ensure!(ty.bytes() == bytes.len() as u64, "{} bytes do not make a {ty}", bytes.len());
            let fit = ty.dtype.bits() >= 8 || bytes.iter().all(|byte| byte >> ty.dtype.bits() == 0);
            ensure!(fit, "a byte has more than the {} bits of {}", ty.dtype.bits(), ty.dtype);
            Ok(ty.clone())
        }
        (Op::Iota { ty, axis }, []) => check_axes(&[*axis], ty).map(|()| ty.clone()),
        (Op::Unary(op), &[a]) => {
            ensure!(op.accepts(a.dtype), "is not defined for {}", a.dtype);
            Ok(a.with_dtype(if *op == UnaryOp::Abs { a.dtype.real() } else { a.dtype }))
        }
        (Op::Binary(op), &[a, b]) => {
            ensure!(op.accepts(a.dtype), "is not defined for {}", a.dtype);
            same(a, b)
        }
        (Op::Compare(op), &[a, b]) => {
            let orders = !matches!(op, CompareOp::Equal | CompareOp::NotEqual);
            ensure!(!(orders && a.dtype.is_complex()), "is not defined for {}", a.dtype);
            Ok(same(a, b)?.with_dtype(DType::U8))
        }
        (Op::Select, &[condition, a, b]) => {
            same(condition, &a.with_dtype(DType::U8))?;
            same(a, b)
        }
        (Op::Convert(dtype), &[a]) => Ok(a.with_dtype(*dtype)),
        (Op::Bitcast(dtype), &[a]) => {
            ensure!(a.dtype.bits() == dtype.bits(), "{} and {dtype} differ in width", a.dtype);
            ensure!(
                !a.dtype.is_complex() && !dtype.is_complex(),
                "is not defined for complex types"
            );
            Ok(a.with_dtype(*dtype))
        }
        (Op::Parts, &[a]) if a.dtype.is_complex() => {
            Ok(TensorType::new(a.dtype.real(), &[&a.dims[..], &[2]].concat()))
        }
        (Op::FromParts, &[a])
            if let (Some(dtype), [dims @ .., 2]) = (a.dtype.complex(), &a.dims[..]) =>
        {
            Ok(TensorType::new(dtype, dims))
        }
        (Op::Reshape(dims), &[a]) => {
            let result = TensorType::new(a.dtype, dims);
            result.verify()?;
            ensure!(result.elements() == a.elements(), "{a} and {result} differ in size");
            Ok(result)
        }
        (Op::Transpose(axes), &[a]) => {
            check_axes(axes, a)?;
            check_length("axes", axes.len(), a.rank())?;
            like(a, extents(a, axes))
        }
        (Op::Broadcast { dims, axes }, &[a]) => {
            let result = TensorType::new(a.dtype, dims);
            let fits = |(&axis, &dim): (&usize, &i64)| dim == 1 || dim == dims[axis];
            check_rising_axes(axes, &result)?;
            let fits = axes.len() == a.rank() && axes.iter().zip(&a.dims).all(fits);
            ensure!(fits, "cannot broadcast {a} to {result}");
            Ok(result)
        }
        (Op::Slice { starts, dims, strides }, &[a]) => {
            check_sizes("starts", starts, a.rank(), 0)?;
            check_sizes("sizes", dims, a.rank(), 1)?;
            check_sizes("strides", strides, a.rank(), 1)?;
            for axis in 0..a.rank() {
                let fits = span(dims[axis], strides[axis]) <= a.dims[axis] - starts[axis];
                ensure!(fits, "the slice leaves axis {axis} of {a}");
            }
            like(a, dims.clone())
        }
        (Op::Reverse(axes), &[a]) => check_axes(axes, a).map(|()| a.clone()),
        (Op::Pad(padding), &[a, value]) => {
            same(value, &TensorType::scalar(a.dtype))?;
            like(a, padded(&a.dims, padding)?)
        }
        (Op::Concat(axis), &[first, ..]) => concat(*axis, first, args),
        (Op::Window { dims, strides, dilations }, &[a]) => {
            let positions = window_positions(&a.dims, dims, strides, dilations)?;
            like(a, positions.into_iter().chain(dims.iter().copied()).collect())
        }
        (Op::DynamicSlice(dims), &[a, ref starts @ ..]) => {
            check_part(a, dims, starts)?;
            like(a, dims.clone())
        }
        (Op::UpdateSlice, &[a, update, ref starts @ ..]) => {
            same_dtype(a, update)?;
            check_part(a, &update.dims, starts).map(|()| a.clone())
        }
        (Op::Gather(axes), &[a, indices]) => {
            check_rising_axes(axes, a)?;
            ensure!(indices.dtype.is_int(), "the indices are {indices}, not integers");
            let fits = indices.dims.last() == Some(&(axes.len() as i64));
            ensure!(fits, "the last axis of {indices} must have {} elements", axes.len());
            let leading = indices.dims[..indices.rank() - 1].iter().copied();
            like(a, leading.chain(other_extents(a, axes)).collect())
        }
        (&Op::TakeAlongAxis(axis), &[a, indices]) => {
            check_axes(&[axis], a)?;
            ensure!(indices.dtype.is_int(), "the indices are {indices}, not integers");
            same_beyond(axis, a, indices).map(|()| indices.with_dtype(a.dtype))
        }
        (Op::IndexedUpdate { axes, .. }, &[a, indices, updates]) => {
            check_update(axes, a, indices, updates).map(|()| a.clone())
        }
        (Op::WindowScatter(spec), &[a, source, initial]) => {
            window_scatter(spec, a, source, initial)
        }
        (Op::Reduce(op, axes), &[a]) => {
            ensure!(op.combiner().accepts(a.dtype), "is not defined for {}", a.dtype);
            check_rising_axes(axes, a)?;
            like(a, other_extents(a, axes))
        }
        (Op::Dot(spec), &[a, b]) => like(a, dot(spec, a, b)?),
        (Op::Conv(spec), &[input, kernel]) => like(input, conv(spec, input, kernel)?),
        _ => bail!("cannot take the operands ({})", TensorType::list(args)),
    }
}

fn concat(axis: usize, first: &TensorType, args: &[&TensorType]) -> Result<TensorType> {
    check_axes(&[axis], first)?;
    let mut result = first.clone();
    for part in &args[1..] {
        same_dtype(first, part)?;
        same_beyond(axis, first, part)?;
        result.dims[axis] = result.dims[axis].saturating_add(part.dims[axis]);
    }
    Ok(result)
}

fn check_update(
    axes: &[usize],
    a: &TensorType,
    indices: &TensorType,
    updates: &TensorType,
) -> Result<()> {
    let (true, &[count, depth]) = (indices.dtype.is_int(), &indices.dims[..]) else {
        bail!("the indices are {indices}, not a matrix of integers")
    };
    ensure!(
        axes.len() as i64 == depth,
        "the last axis of {indices} must have {} elements",
        axes.len()
    );
    check_axes(axes, a)?;
    let others = other_extents(a, axes);
    let fits = updates.dims.first() == Some(&count)
        && updates.dtype == a.dtype
        && updates.rank() == 1 + others.len()
        && updates.dims[1..].iter().zip(&others).all(|(part, whole)| part <= whole);
    ensure!(fits, "the updates {updates} do not fit {a} and {indices}");
    Ok(())
}

fn window_scatter(
    spec: &WindowScatter,
    a: &TensorType,
    source: &TensorType,
    initial: &TensorType,
) -> Result<TensorType> {
    let is_ordered = matches!(spec.extreme, ReduceOp::Min | ReduceOp::Max) && !a.dtype.is_complex();
    ensure!(is_ordered, "is not defined for {}", a.dtype);
    ensure!(spec.padding.iter().all(|pad| pad.interior == 0), "takes no interior padding");
    same(initial, &TensorType::scalar(initial.dtype))?;
    let space = padded(&a.dims, &spec.padding)?;
    let dims = window_positions(&space, &spec.dims, &spec.strides, &spec.dilations)?;
    let wanted = TensorType { dtype: initial.dtype, dims };
    ensure!(*source == wanted, "the source is {source}, not {wanted}");
    Ok(a.with_dtype(initial.dtype))
}

fn dot(spec: &Dot, a: &TensorType, b: &TensorType) -> Result<Dims> {
    same_dtype(a, b)?;
    for (side, ty) in [a, b].into_iter().enumerate() {
        check_axes(&[&spec.batch[side][..], &spec.contract[side]].concat(), ty)?;
    }
    for (name, [left, right]) in [("batch", &spec.batch), ("contracted", &spec.contract)] {
        ensure!(extents(a, left) == extents(b, right), "the {name} axes of {a} and {b} differ");
    }
    let mut dims = extents(a, &spec.batch[0]);
    dims.extend(extents(a, &spec.free_axes(0, a.rank())));
    dims.extend(extents(b, &spec.free_axes(1, b.rank())));
    Ok(dims)
}

fn conv(spec: &Conv, input: &TensorType, kernel: &TensorType) -> Result<Dims> {
    same_dtype(input, kernel)?;
    let ranks_fit = input.rank() >= 2 && input.rank() == kernel.rank();
    ensure!(ranks_fit, "{input} and {kernel} need one rank, of 2 or more");
    let (by_feature, by_batch) = (spec.feature_groups, spec.batch_groups);
    check_sizes("groups", &[by_feature, by_batch], 2, 1)?;
    let groups_fit = input.dims[1] == kernel.dims[1].saturating_mul(by_feature)
        && input.dims[0] % by_batch == 0
        && kernel.dims[0] % by_feature == 0
        && kernel.dims[0] % by_batch == 0;
    ensure!(
        groups_fit,
        "{input} and {kernel} do not fit {by_feature} feature and {by_batch} batch groups"
    );
    let space = padded(&input.dims[2..], &spec.padding)?;
    let space = window_positions(&space, &kernel.dims[2..], &spec.strides, &spec.kernel_dilations)?;
    Ok([input.dims[0] / by_batch, kernel.dims[0]].into_iter().chain(space).collect())
}

fn padded(dims: &[i64], padding: &[Padding]) -> Result<Dims> {
    check_length("paddings", padding.len(), dims.len())?;
    for pad in padding {
        check_sizes("edge padding", &[pad.low, pad.high], 2, -MAX_ELEMENTS)?;
        check_sizes("interior padding", &[pad.interior], 1, 0)?;
    }
    let dims: Dims = dims.iter().zip(padding).map(|(&dim, pad)| pad.apply(dim)).collect();
    check_sizes("padded extents", &dims, dims.len(), 1).map(|()| dims)
}

fn window_positions(dims: &[i64], window: &[i64], strides: &[i64], gaps: &[i64]) -> Result<Dims> {
    check_sizes("window sizes", window, dims.len(), 1)?;
    check_sizes("strides", strides, dims.len(), 1)?;
    check_sizes("dilations", gaps, dims.len(), 1)?;
    let positions = (0..dims.len()).map(|axis| {
        let room = dims[axis] - span(window[axis], gaps[axis]);
        ensure!(room >= 0, "the window {window:?} does not fit in {dims:?}");
        Ok(room / strides[axis] + 1)
    });
    positions.collect()
}

/// The distance covered by `count` elements that lie `step` apart.
fn span(count: i64, step: i64) -> i64 {
    (count - 1).saturating_mul(step).saturating_add(1)
}

fn check_part(whole: &TensorType, part: &[i64], starts: &[&TensorType]) -> Result<()> {
    check_sizes("sizes", part, whole.rank(), 1)?;
    check_length("starts", starts.len(), whole.rank())?;
    ensure!(part.iter().zip(&whole.dims).all(|(a, b)| a <= b), "{part:?} does not fit in {whole}");
    let scalars = starts.iter().all(|start| start.rank() == 0 && start.dtype.is_int());
    ensure!(scalars, "the starts ({}) must be integer scalars", TensorType::list(starts));
    Ok(())
}

fn same(a: &TensorType, b: &TensorType) -> Result<TensorType> {
    ensure!(a == b, "the operands {a} and {b} must have one type");
    Ok(a.clone())
}

fn same_beyond(axis: usize, a: &TensorType, b: &TensorType) -> Result<()> {
    let fits = a.rank() == b.rank() && other_extents(a, &[axis]) == other_extents(b, &[axis]);
    ensure!(fits, "{a} and {b} differ beyond axis {axis}");
    Ok(())
}

fn same_dtype(a: &TensorType, b: &TensorType) -> Result<()> {
    ensure!(a.dtype == b.dtype, "the operands {a} and {b} must have one element type");
    Ok(())
}

fn extents(ty: &TensorType, axes: &[usize]) -> Dims {
    axes.iter().map(|&axis| ty.dims[axis]).collect()
}

fn other_extents(ty: &TensorType, axes: &[usize]) -> Dims {
    (0..ty.rank()).filter(|axis| !axes.contains(axis)).map(|axis| ty.dims[axis]).collect()
}

fn check_axes(axes: &[usize], ty: &TensorType) -> Result<()> {
    for (at, axis) in axes.iter().enumerate() {
        ensure!(*axis < ty.rank(), "{ty} has no axis {axis}");
        ensure!(!axes[..at].contains(axis), "axis {axis} is named twice");
    }
    Ok(())
}

fn check_rising_axes(axes: &[usize], ty: &TensorType) -> Result<()> {
    ensure!(axes.is_sorted(), "the axes {axes:?} must rise");
    check_axes(axes, ty)
}

fn check_length(name: &str, found: usize, wanted: usize) -> Result<()> {
    ensure!(found == wanted, "needs {wanted} {name}, not {found}");
    Ok(())
}

fn check_sizes(name: &str, sizes: &[i64], count: usize, least: i64) -> Result<()> {
    check_length(name, sizes.len(), count)?;
    let fit = sizes.iter().all(|size| (least..=MAX_ELEMENTS).contains(size));
    ensure!(fit, "the {name} {sizes:?} must be from {least} to {MAX_ELEMENTS}");
    Ok(())
}
