//! Values that look and compress like a web shop's orders.

use std::fmt::Write;

const STATUSES: [&str; 6] = ["placed", "paid", "packed", "shipped", "delivered", "returned"];
const COUNTRIES: [&str; 8] = ["DE", "US", "JP", "BR", "IN", "FR", "NG", "AU"];
const PRODUCTS: [&str; 7] = ["kettle", "desk lamp", "rain jacket", "notebook", "headphones", "olive oil", "tent"];
/// No order is smaller.
pub const MIN_VALUE_BYTES: usize = 100;
const MAX_ITEM_BYTES: usize = 70;

/// A JSON object of exactly `bytes`, which must be at least `MIN_VALUE_BYTES`.
pub fn order(rng: &mut fastrand::Rng, bytes: usize) -> Vec<u8> {
    let (id, customer, total) = (rng.u32(..), rng.u32(..5_000_000), rng.f32() * 900.);
    let (status, country) = (STATUSES[rng.usize(..STATUSES.len())], COUNTRIES[rng.usize(..COUNTRIES.len())]);
    let mut json =
        format!(r#"{{"customer":{customer},"status":"{status}","country":"{country}","total":{total:.2},"items":["#);
    let tail = format!(r#"],"order":"{id:08x}"#);
    while json.len() + MAX_ITEM_BYTES + tail.len() + 2 <= bytes {
        let (sku, name) = (rng.u32(..200_000), PRODUCTS[rng.usize(..PRODUCTS.len())]);
        let (separator, count, price) = (if json.ends_with('[') { "" } else { "," }, rng.u8(1..6), rng.f32() * 200.);
        write!(json, r#"{separator}{{"sku":"SKU-{sku:06}","name":"{name}","quantity":{count},"price":{price:.2}}}"#)
            .ok();
    }
    json += &tail;
    json.truncate(bytes - 2);
    json.extend(std::iter::repeat_with(|| rng.digit(16)).take(bytes - 2 - json.len()));
    (json + "\"}").into_bytes()
}

/// Visits each of `0..count` once, in an order that scatters neighbours over the whole range.
#[derive(Debug, Clone, Copy)]
pub struct Scatter {
    count: u64,
    stride: u64,
}

impl Scatter {
    pub fn new(count: u64) -> Self {
        fn common_divisor(a: u64, b: u64) -> u64 {
            if b == 0 { a } else { common_divisor(b, a % b) }
        }
        let golden = (count as f64 * 0.618_034) as u64;
        let stride = (golden..count).find(|&stride| common_divisor(count, stride) == 1).unwrap_or(1);
        Self { count: count.max(1), stride }
    }

    pub fn at(&self, position: u64) -> u64 {
        (u128::from(position) * u128::from(self.stride) % u128::from(self.count)) as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_order_is_json_of_the_exact_size() {
        let mut rng = fastrand::Rng::with_seed(0);
        for bytes in (MIN_VALUE_BYTES..1100).chain([MIN_VALUE_BYTES; 500]) {
            let order = order(&mut rng, bytes);
            assert_eq!(order.len(), bytes);
            assert!(serde_json::from_slice::<serde_json::Value>(&order).unwrap()["order"].is_string());
        }
    }

    #[test]
    fn scattering_leaves_nothing_out() {
        for count in 0..200 {
            let mut visited: Vec<_> = (0..count).map(|position| Scatter::new(count).at(position)).collect();
            visited.sort_unstable();
            assert!(visited.into_iter().eq(0..count));
        }
    }
}
