//! What PTX says of its entry points. The driver has accepted the text, so this only has to find things.

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Signature<'a> {
    pub name: &'a str,
    /// The bytes of each parameter. Empty if one has a form that is not known here.
    pub sizes: Vec<usize>,
    /// The only block that it runs with, from `.reqntid`.
    pub block: Option<[u32; 3]>,
}

pub(super) fn signatures(ptx: &str) -> Vec<Signature<'_>> {
    let tokens = tokens(ptx);
    tokens.split(|&token| token == ".entry").skip(1).filter_map(signature).collect()
}

/// `tokens` follow `.entry`. A declaration with no body gives `None`.
fn signature<'a>(tokens: &[&'a str]) -> Option<Signature<'a>> {
    let (&name, rest) = tokens.split_first()?;
    let (parameters, rest) = match rest {
        ["(", rest @ ..] => rest.split_at(rest.iter().position(|&token| token == ")")?),
        _ => (&[][..], rest),
    };
    let directives = &rest[..rest.iter().position(|&token| token == "{")?];
    if directives.contains(&";") && !directives.contains(&".pragma") {
        return None;
    }
    let sizes: Option<_> = parameters.split(|&token| token == ",").map(size).collect();
    let block = directives.iter().position(|&token| token == ".reqntid").and_then(|at| {
        let given = directives[at + 1..].iter().take_while(|token| !token.starts_with('.'));
        let mut given = given.filter(|&&token| token != ",").map(|token| token.parse().ok());
        let mut next = || given.next().unwrap_or(Some(1));
        Some([next()?, next()?, next()?])
    });
    Some(Signature { name, sizes: sizes.unwrap_or_default(), block })
}

/// Of a declaration such as `.param .align 8 .b8 name[16]`.
fn size(tokens: &[&str]) -> Option<usize> {
    let bits = |token: &&str| {
        token.strip_prefix('.')?.strip_prefix(['b', 'u', 's', 'f'])?.parse::<usize>().ok()
    };
    let count = match tokens {
        [.., "[", count, "]"] => count.parse().ok()?,
        _ => 1,
    };
    (tokens.iter().find_map(bits)? / 8).checked_mul(count)
}

/// Words, directives and single marks, without comments and strings.
fn tokens(mut rest: &str) -> Vec<&str> {
    let is_word = |c: char| c.is_ascii_alphanumeric() || "_$%".contains(c);
    let mut tokens = Vec::new();
    while let Some(first) = rest.chars().next() {
        let skipped =
            [("//", "\n"), ("/*", "*/"), ("\"", "\"")].iter().find_map(|(open, close)| {
                Some(rest.strip_prefix(open)?.split_once(close).map_or("", |(_, after)| after))
            });
        let after = &rest[first.len_utf8()..];
        let after = match first == '.' || is_word(first) {
            true => after.trim_start_matches(is_word),
            false => after,
        };
        if skipped.is_none() && !first.is_whitespace() {
            tokens.push(&rest[..rest.len() - after.len()]);
        }
        rest = skipped.unwrap_or(after);
    }
    tokens
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_entry_has_its_sizes_and_block_whatever_lies_around_it() {
        let ptx = r#"
            // .entry commented(.param .u8 a) {}
            .file 1 "a/.entry//é.py"
            .entry declared(.param .u32 a);
            .func (.param .b32 r) helper(.param .b64 a) { ret; }
            .visible .entry triton(
                .param .u64 .ptr .global .align 1 a, /* .param .u8 b, */
                .param .align 64 .b8 map[128], .param.f32 c, .param .u16 d
            )
            .reqntid 128, 2 .minnctapersm 1
            { ret; }
            .entry bare { ret; }
            .entry texture(.param .texref t, .param .u32 n) .maxntid 64 { ret; }
        "#;
        let plain = |name| Signature { name, ..Signature::default() };
        let triton =
            Signature { name: "triton", sizes: vec![8, 128, 4, 2], block: Some([128, 2, 1]) };
        assert_eq!(signatures(ptx), [triton, plain("bare"), plain("texture")]);
    }
}
