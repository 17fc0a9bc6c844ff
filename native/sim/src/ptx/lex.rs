//! Splits ASCII PTX into tokens, dropping comments.
//!
//! An opcode with its modifiers (`ld.global.f32`) is one word. A directive ends at the next dot,
//! so `.reg.b16` is two.

use super::{Checked, refuse};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Token<'a> {
    Word(&'a str),
    /// Without its dot.
    Directive(&'a str),
    Number(&'a str),
    Text,
    Mark(u8),
    End,
}

/// Each token with its line. The last is `End`.
pub fn tokens(text: &str) -> Checked<Vec<(Token<'_>, u32)>> {
    let bytes = text.as_bytes();
    let is_word = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$');
    let (mut tokens, mut at, mut line) = (Vec::new(), 0, 1);
    while let Some(&first) = bytes.get(at) {
        let rest = &text[at..];
        let mut length = 1;
        let mut extend = |more: &dyn Fn(u8, usize) -> bool| {
            while bytes.get(at + length).is_some_and(|&byte| more(byte, at + length)) {
                length += 1;
            }
            &rest[..length]
        };
        let token = match first {
            b'/' if rest.starts_with("//") => {
                extend(&|byte, _| byte != b'\n');
                None
            }
            b'/' if rest.starts_with("/*") => {
                let Some(end) = rest[2..].find("*/") else {
                    return refuse(line, "unterminated comment");
                };
                length = end + 4;
                None
            }
            b'"' => {
                let Some(end) = rest[1..].find('"') else {
                    return refuse(line, "unterminated string");
                };
                length = end + 2;
                Some(Token::Text)
            }
            b'.' => Some(Token::Directive(&extend(&|byte, _| is_word(byte))[1..])),
            b'0'..=b'9' => {
                let decimal = !bytes.get(at + 1).is_some_and(|byte| b"xXfFdD".contains(byte));
                Some(Token::Number(extend(&|byte, index| {
                    let signs_exponent =
                        decimal && b"+-".contains(&byte) && b"eE".contains(&bytes[index - 1]);
                    is_word(byte) || byte == b'.' || signs_exponent
                })))
            }
            _ if is_word(first) || first == b'%' => Some(Token::Word(extend(&|byte, index| {
                let scopes = byte == b':'
                    && (bytes[index - 1] == b':' || bytes.get(index + 1) == Some(&b':'));
                is_word(byte) || byte == b'.' || scopes
            }))),
            _ if first.is_ascii_whitespace() => None,
            _ => Some(Token::Mark(first)),
        };
        tokens.extend(token.map(|token| (token, line)));
        line += rest[..length].bytes().filter(|&byte| byte == b'\n').count() as u32;
        at += length;
    }
    tokens.push((Token::End, line));
    Ok(tokens)
}
