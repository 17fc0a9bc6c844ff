//! The graphs whose traffic is counted, and whose machine code `scripts/check-sass` reads.

/// What a workload is held to, beyond being printed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bound {
    /// Memory bounds it, and its threads ask for each byte once.
    Once,
    /// The same on an H100, whose shared memory holds a row. Elsewhere it is `Cached`.
    Kept,
    /// Memory bounds it, and a small operand or the edge of a window is asked for again.
    Cached,
    /// As `Once`, but its lines start inside sectors, so it moves an element at a time.
    Unaligned,
    /// Memory bounds it, and its threads take single elements and entries of a small table.
    Table,
    /// It is bound by arithmetic, has several passes by nature, or is known to miss a limit.
    Other,
}

pub struct Workload {
    pub name: String,
    pub parameters: String,
    /// Parted by `;`. The last gives `%y`.
    pub statements: String,
    pub bound: Bound,
}

fn workload(name: String, parameters: String, statements: &str, bound: Bound) -> Workload {
    Workload { name, parameters, statements: statements.into(), bound }
}

/// The kernels that memory bounds, and the routines. Their sizes grow with `scale`.
pub fn streams(scale: i64) -> Vec<Workload> {
    let kinds = [maps, reductions, short_products, windows, routines, transforms, factorisations];
    kinds.into_iter().flat_map(|kind| kind(scale)).collect()
}

fn maps(scale: i64) -> Vec<Workload> {
    let (rows, length) = (128 * scale, 100_003 * scale);
    let mut all = Vec::new();
    for t in ["f32", "bf16"] {
        let (flat, matrix) = (format!("{t}[{length}]"), format!("{t}[{rows},768]"));
        let gelu = "%s = add %x, %b; %e = erf %s; %h = multiply %s, %e; %y = add %s, %h";
        all.extend([
            workload(
                format!("add {flat}"),
                format!("%x: {flat}, %z: {flat}"),
                "%y = add %x, %z",
                Bound::Once,
            ),
            workload(
                format!("bias and erf {matrix}"),
                format!("%x: {matrix}, %b: {t}[768]"),
                gelu,
                Bound::Cached,
            ),
        ]);
    }
    let turned = [
        ("f32", rows, 768),
        ("bf16", rows, 768),
        ("s8", rows, 768),
        ("f32", rows + 1, 767),
        ("bf16", rows + 1, 767),
    ];
    all.extend(turned.map(|(t, rows, columns)| {
        let bound = match (columns % 2, t) {
            (0, _) => Bound::Once,
            (_, "f32") => Bound::Unaligned,
            _ => Bound::Other,
        };
        let x = format!("{t}[{rows},{columns}]");
        workload(format!("transpose {x}"), format!("%x: {x}"), "%y = transpose %x", bound)
    }));
    all
}

fn reductions(scale: i64) -> Vec<Workload> {
    let mut all = Vec::new();
    let shape = |t: &str, length: i64| {
        ((scale << 17) / length, format!("{t}[{},{length}]", (scale << 17) / length))
    };
    let whole = [
        ("f32", 4096, 1),
        ("bf16", 768, 1),
        ("f32", 1001, 1),
        ("f32", 768, 0),
        ("bf16", 4096, 0),
        ("f32", 16, 0),
        ("f32", 49, 1),
        ("f32", 10, 1),
        ("bf16", 49, 1),
        ("f32", 100, 1),
    ];
    let whole = whole.map(|(t, length, axis)| (shape(t, length).1, axis, Bound::Once));
    // Long enough at any scale to be worth wide blocks.
    let odd =
        ["f32", "bf16"].map(|t| (format!("{t}[{},1001]", 1000 + 64 * scale), 0, Bound::Unaligned));
    let small = ["f32[300,1001]", "f32[4096,49]"].map(|x| (x.into(), 0, Bound::Other));
    for (x, axis, bound) in whole.into_iter().chain(odd).chain(small) {
        let (way, statement) = (["columns", "rows"][axis], format!("%y = sum %x axes=[{axis}]"));
        all.push(workload(format!("sum of {way} {x}"), format!("%x: {x}"), &statement, bound));
    }
    let lengths = [
        ("f32", 10),
        ("f32", 49),
        ("f32", 16),
        ("f32", 128),
        ("bf16", 1024),
        ("f32", 197),
        ("f16", 577),
        ("f32", 8192),
        ("f32", 50_257),
        ("bf16", 50_257),
    ];
    for (t, length) in lengths {
        let (rows, x) = shape(t, length);
        let softmax = format!(
            "%most = reduce_max %x axes=[1]; %m = reshape %most : {t}[{rows},1]; %d = subtract %x, %m
             %e = exp %d; %total = sum %e axes=[1]; %t = reshape %total : {t}[{rows},1]
             %one = const value=1 : {t}[]; %r = divide %one, %t; %y = multiply %r, %e"
        );
        let bound = if length > 16_384 { Bound::Kept } else { Bound::Once };
        all.push(workload(format!("softmax {x}"), format!("%x: {x}"), &softmax, bound));
    }
    for (t, length) in [("f32", 49), ("f32", 768), ("bf16", 768), ("bf16", 4096), ("f32", 32_768)] {
        let (rows, x) = shape(t, length);
        let norm = format!(
            "%n = const value={length} : {t}[]; %sum = sum %x axes=[1]; %s = reshape %sum : {t}[{rows},1]
             %mean = divide %s, %n; %d = subtract %x, %mean; %squares = multiply %d, %d
             %total = sum %squares axes=[1]; %t = reshape %total : {t}[{rows},1]; %v = divide %t, %n
             %r = rsqrt %v; %unit = multiply %d, %r; %scaled = multiply %unit, %g; %y = add %scaled, %b"
        );
        let parameters = format!("%x: {x}, %g: {t}[{length}], %b: {t}[{length}]");
        all.push(workload(format!("layer norm {x}"), parameters, &norm, Bound::Cached));
    }
    all
}

fn short_products(scale: i64) -> Vec<Workload> {
    let large = 256 * scale;
    let shapes = [
        ("f32", "f32", 1, 768, 768),
        ("bf16", "bf16", 1, 576, 1536),
        ("bf16", "bf16", 1, large, large),
        ("f32", "s8", 1, large, large),
        ("bf16", "bf16", 8, large, large),
        ("f32", "f32", 3, large, large),
    ];
    let product = |(t, stored, rows, depth, features): (&str, &str, i64, i64, i64), axis: usize| {
        let dims = [format!("{depth},{features}"), format!("{features},{depth}")];
        let weights = format!("{stored}[{}]", dims[axis]);
        workload(
            format!("{t}[{rows},{depth}] by {weights}{}", ["", " transposed"][axis]),
            format!("%x: {t}[{rows},{depth}], %q: {weights}"),
            &format!(
                "%w = convert %q : {t}[{}]; %y = dot %x, %w left=[1] right=[{axis}]",
                dims[axis]
            ),
            Bound::Cached,
        )
    };
    let (words, groups) = (large / 4, large / 16);
    let nibbles = |rows: i64| {
        workload(
            format!("f32[{rows},{}] by 4 bits in groups of 32", 2 * large),
            format!("%x: f32[{rows},{}], %q: s32[{large},{words},1], %s: f16[{large},{groups},1]", 2 * large),
            &format!(
                "%i = iota : s32[8]; %four = const value=4 : s32[]; %by = multiply %i, %four
                 %moved = right_shift %q, %by; %mask = const value=15 : s32[]; %c = bitwise_and %moved, %mask
                 %g = reshape %c : s32[{large},{groups},32]; %v = convert %g : f32[{large},{groups},32]
                 %t = convert %s : f32[{large},{groups},1]; %scaled = multiply %v, %t
                 %w = reshape %scaled : f32[{large},{}]; %y = dot %x, %w left=[1] right=[1]",
                2 * large
            ),
            Bound::Cached,
        )
    };
    let plain = shapes.into_iter().flat_map(|shape| [product(shape, 0), product(shape, 1)]);
    plain.chain([1, 4].map(nibbles)).collect()
}

fn windows(scale: i64) -> Vec<Workload> {
    let depthwise = |(t, window): (&str, i64)| {
        let (x, pad) = (format!("{t}[{scale},28,28,128]"), window / 2);
        workload(
            format!("depthwise {window}x{window} {x}"),
            format!("%x: {x}, %w: {t}[{window},{window},1,128]"),
            &format!(
                "%i = transpose %x axes=[0,3,1,2]; %k = transpose %w axes=[3,2,0,1]
                 %c = conv %i, %k feature_groups=128 low=[{pad},{pad}] high=[{pad},{pad}]
                 %y = transpose %c axes=[0,2,3,1]"
            ),
            Bound::Cached,
        )
    };
    [("f32", 3), ("bf16", 3), ("f32", 7)].map(depthwise).into()
}

fn routines(scale: i64) -> Vec<Workload> {
    let (rows, count) = (16 * scale, 64 * scale);
    let scan = |dims: String, axis: usize, bound| {
        let statement = format!("%y = scan %x op=sum axis={axis}");
        workload(
            format!("scan of axis {axis} f32[{dims}]"),
            format!("%x: f32[{dims}]"),
            &statement,
            bound,
        )
    };
    let ranks = |name: &str, keys: String, count: i64| {
        let statement = format!("%y = rank_keys %x count={count}");
        workload(format!("{name} {keys}"), format!("%x: {keys}"), &statement, Bound::Other)
    };
    let scatter = |name: &str, add: bool| {
        workload(
            format!("{name} f32[{count},256]"),
            format!("%a: f32[256,256], %at: s64[{count}], %new: f32[{count},256]"),
            &format!("%y = scatter_rows %a, %at, %new add={add}"),
            Bound::Other,
        )
    };
    vec![
        scan(format!("{rows},4096"), 1, Bound::Once),
        scan(format!("128,{}", 512 * scale), 0, Bound::Once),
        scan(format!("{}", 100_003 * scale), 0, Bound::Other),
        ranks("argsort", format!("u32[{rows},64]"), 64),
        ranks("argsort", format!("u64[{scale},4096]"), 4096),
        ranks("argsort", format!("u32[{}]", 5003 * scale), 5003 * scale),
        ranks("top 50", format!("u32[{scale},50257]"), 50),
        scatter("indexed_add", true),
        scatter("indexed_put", false),
    ]
}

fn transforms(scale: i64) -> Vec<Workload> {
    let shapes = [("f32", 4096), ("f32", 400), ("c64", 1001), ("c128", 2048), ("c64", 16 << 10)];
    let transform = |(t, length): (&str, i64)| {
        let x = format!("{t}[{},{length}]", (scale << 15) / length);
        let bound = if length > 4096 { Bound::Other } else { Bound::Table };
        workload(format!("fft {x}"), format!("%x: {x}"), "%y = fft %x", bound)
    };
    shapes.map(transform).into()
}

fn factorisations(scale: i64) -> Vec<Workload> {
    let ops = [
        ("cholesky", "%y = cholesky %x"),
        ("solve", "%y = triangular_solve %x, %x"),
        ("lu", "%f = lu %x; %y = result %f index=2"),
        ("qr", "%f = qr %x; %y = result %f index=0"),
    ];
    let shapes = [("f32", 1, 64 * scale), ("f64", 2, 65), ("f32", 64 * scale, 7)];
    let each = |(t, batch, n): (&str, i64, i64)| {
        let x = format!("{t}[{batch},{n},{n}]");
        ops.map(|(name, op)| workload(format!("{name} {x}"), format!("%x: {x}"), op, Bound::Other))
    };
    shapes.into_iter().flat_map(each).collect()
}
