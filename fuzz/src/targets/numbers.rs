//! A mutation for JSON. Nearly every change of bytes breaks its syntax, and so never reaches what uses its numbers.

const EDGES: [i128; 9] =
    [0, 1, 100, 255, i32::MAX as i128, u32::MAX as i128, i64::MAX as i128, u64::MAX as i128, i64::MIN as i128];

/// `input` with one of its JSON numbers changed; `None` if it has none.
pub fn change_one(input: &[u8], rng: &mut fastrand::Rng) -> Option<Vec<u8>> {
    let is_digit = |byte: &u8| byte.is_ascii_digit() || *byte == b'-';
    let starts: Vec<_> =
        (1..input.len()).filter(|&at| b":,[".contains(&input[at - 1]) && is_digit(&input[at])).collect();
    let (head, rest) = input.split_at(rng.choice(starts)?);
    let (digits, tail) = rest.split_at(rest.iter().position(|byte| !is_digit(byte))?);
    let near = if rng.bool() { str::from_utf8(digits).ok()?.parse().ok()? } else { rng.choice(EDGES)? };
    let number = near.saturating_add(rng.choice([-2, -1, 0, 0, 1])?);
    Some([head, number.to_string().as_bytes(), tail].concat())
}
