//! The graphs of products with weights in many quantised formats. `scripts/check-sass` assembles them too.

/// Statements that compute `%wide` in `f32` from `%codes` and `%scales`.
pub struct Format {
    pub name: &'static str,
    codes: String,
    scales: String,
    statements: String,
    /// Whether the weights are `[k, n]`.
    is_transposed: bool,
}

/// For `n` outputs and `k` inputs, which are multiples of 8 and of 32.
pub fn formats(n: i64, k: i64) -> Vec<Format> {
    let (groups, words) = (k / 32, k / 8);
    let int = |name: &str, value: i64, ty: &str| format!("%{name} = const value={value} : {ty}[];");
    let grouped = |name, codes: String, values: String| {
        Format {
        name,
        codes,
        scales: format!("f16[{n},{groups},1]"),
        statements: format!(
            "{values}; %g = reshape %v : f32[{n},{groups},32]; %s = convert %scales : f32[{n},{groups},1];
             %scaled = multiply %g, %s; %wide = reshape %scaled : f32[{n},{k}]"
        ),
        is_transposed: false,
    }
    };
    let fields = |ty: &str, bits: i64, dims: String| {
        format!(
            "{}{}%i = iota : {ty}[{}]; %shifts = multiply %i, %bits; %moved = right_shift %codes, %shifts;
             %f = bitwise_and %moved, %mask; %u = convert %f : f32[{dims}]",
            int("bits", bits, ty),
            int("mask", (1 << bits) - 1, ty),
            32 / bits
        )
    };
    let nibbles = |axis: usize, dims: String| {
        format!(
            "{}{}%low = bitwise_and %codes, %mask; %high = right_shift %codes, %four;
             %both = concatenate %low, %high axis={axis}; %v = convert %both : f32[{dims}]",
            int("mask", 15, "u8"),
            int("four", 4, "u8")
        )
    };
    let plain = |name, ty: &str| {
        grouped(name, format!("{ty}[{n},{k}]"), format!("%v = convert %codes : f32[{n},{k}]"))
    };
    let by_channel = |name, ty: &str| Format {
        name,
        codes: format!("{ty}[{k},{n}]"),
        scales: format!("f32[{n}]"),
        statements: format!("%v = convert %codes : f32[{k},{n}]; %wide = multiply %v, %scales"),
        is_transposed: true,
    };
    let stacked: String = (0..8)
        .map(|i| {
            let shift = int(&format!("by{i}"), 4 * i, "u32");
            format!("{shift} %m{i} = right_shift %codes, %by{i}; %f{i} = bitwise_and %m{i}, %mask;")
        })
        .collect();
    let offset = |name, ty, bits| {
        let dims = format!("{n},{},{}", k * bits / 32, 32 / bits);
        let values = fields(ty, bits, dims) + ";" + &int("zero", 1 << (bits - 1), "f32");
        grouped(name, format!("{ty}[{n},{},1]", k * bits / 32), values + "%v = subtract %u, %zero")
    };
    vec![
        grouped(
            "nibbles in s32",
            format!("s32[{n},{words},1]"),
            fields("s32", 4, format!("{n},{words},8"))
                + ";"
                + &int("zero", 8, "s32")
                + &format!("%c = subtract %f, %zero; %v = convert %c : f32[{n},{words},8]"),
        ),
        offset("nibbles in u32", "u32", 4),
        offset("2 bits in u32", "u32", 2),
        offset("bytes in u32", "u32", 8),
        grouped("nibbles in turn", format!("u8[{n},{},1]", k / 2), nibbles(2, format!("{n},{},2", k / 2))),
        grouped("nibbles by halves", format!("u8[{n},{groups},16]"), nibbles(2, format!("{n},{groups},32"))),
        grouped(
            "eight stacked fields",
            format!("u32[{n},{words},1]"),
            format!(
                "{}{stacked} %all = concatenate %f0, %f1, %f2, %f3, %f4, %f5, %f6, %f7 axis=2;
                 %v = convert %all : f32[{n},{words},8]",
                int("mask", 15, "u32")
            ),
        ),
        grouped(
            "digits by division",
            format!("u8[{n},{},1]", k / 2),
            format!(
                "{}%low = remainder %codes, %base; %high = divide %codes, %base;
                 %both = concatenate %low, %high axis=2; %v = convert %both : f32[{n},{},2]",
                int("base", 16, "u8"),
                k / 2
            ),
        ),
        grouped(
            "a codebook",
            format!("u4[{n},{k},1]"),
            "%book = const value=[-8,-5,-3,-2,-1.5,-1,-0.5,0,0.25,0.5,1,1.5,2,3,5,8] : f32[16];
             %v = gather %book, %codes"
                .into(),
        ),
        plain("s8", "s8"),
        plain("s4", "s4"),
        plain("s2", "s2"),
        plain("fp8", "f8_e4m3fn"),
        by_channel("s8 by channel", "s8"),
        by_channel("fp8 by channel", "f8"),
        Format {
            name: "u8 with a zero point",
            codes: format!("u8[{n},{k}]"),
            scales: "f32[]".into(),
            statements: format!(
                "%v = convert %codes : f32[{n},{k}]; %zero = multiply %scales, %scales;
                 %c = subtract %v, %zero; %wide = multiply %c, %scales"
            ),
            is_transposed: false,
        },
        Format {
            name: "nibbles down the columns",
            codes: format!("s32[{words},{n},1]"),
            scales: format!("f16[{groups},1,{n}]"),
            statements: format!(
                "{}; %t = transpose %u axes=[0,2,1]; %g = reshape %t : f32[{groups},32,{n}];
                 %s = convert %scales : f32[{groups},1,{n}]; %scaled = multiply %g, %s;
                 %wide = reshape %scaled : f32[{k},{n}]",
                fields("s32", 4, format!("{words},{n},8"))
            ),
            is_transposed: true,
        },
        Format {
            name: "nibbles along the rows",
            codes: format!("s32[{k},{},1]", n / 8),
            scales: format!("f16[{groups},1,{n}]"),
            statements: format!(
                "{}; %g = reshape %u : f32[{groups},32,{n}]; %s = convert %scales : f32[{groups},1,{n}];
                 %scaled = multiply %g, %s; %wide = reshape %scaled : f32[{k},{n}]",
                fields("s32", 4, format!("{k},{},8", n / 8))
            ),
            is_transposed: true,
        },
    ]
}

impl Format {
    pub fn parameters(&self) -> String {
        format!("%codes: {}, %scales: {}", self.codes, self.scales)
    }

    /// Statements for `%y0`, `%y1` and so on from `%x0`, `%x1` and so on.
    pub fn products(&self, dtype: &str, [n, k]: [i64; 2], count: usize) -> String {
        let (dims, axis) = if self.is_transposed { ([k, n], 0) } else { ([n, k], 1) };
        let products =
            (0..count).map(|i| format!("%y{i} = dot %x{i}, %w left=[1] right=[{axis}];"));
        let products: String = products.collect();
        format!("{}; %w = convert %wide : {dtype}{dims:?}; {products}", self.statements)
            .replace(';', "\n")
    }

    pub fn graph(&self, dtype: &str, sides @ [_, k]: [i64; 2], rows: &[i64]) -> String {
        let inputs =
            rows.iter().enumerate().map(|(i, rows)| format!(", %x{i}: {dtype}[{rows},{k}]"));
        let results: Vec<_> = (0..rows.len()).map(|i| format!("%y{i}")).collect();
        format!(
            "graph main({}{}) {{\n{}\nreturn {}\n}}",
            self.parameters(),
            inputs.collect::<String>(),
            self.products(dtype, sides, rows.len()),
            results.join(", ")
        )
    }
}
