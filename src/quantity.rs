//! Kubernetes quantities, as far as counting threads and sizing a gang need them.

/// The number that a quantity such as `500m` or `2Gi` stands for, unless it is negative or malformed.
pub fn amount(quantity: &str) -> Option<f64> {
    let binary = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"].into_iter().zip((1..).map(|power| 1024f64.powi(power)));
    let decimal = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"].into_iter();
    let decimal = decimal.zip((-3..).map(|power| 1000f64.powi(power)));
    binary.chain(decimal).find_map(|(suffix, scale)| {
        // An exponent cannot go with a suffix.
        let number = quantity
            .strip_suffix(suffix)
            .filter(|number| suffix.is_empty() || !number.contains(['e', 'E']))?;
        Some(number.parse::<f64>().ok()? * scale).filter(|amount| amount.is_finite() && *amount >= 0.0)
    })
}

/// The same for a quantity in JSON, which may be a bare number.
pub fn json_amount(quantity: &serde_json::Value) -> Option<f64> {
    quantity.as_f64().or_else(|| amount(quantity.as_str()?))
}

#[cfg(test)]
mod tests {
    use super::amount;

    #[test]
    fn reads_what_the_api_server_reads() {
        for (text, value) in
            [("500m", 0.5), ("2000m", 2.0), ("0.5", 0.5), ("1.5Ki", 1536.0), ("1e3", 1e3), ("1E", 1e18)]
        {
            assert_eq!(amount(text), Some(value), "{text}");
        }
        for text in ["", "16GB", "1 Gi", "-1", "inf", "nan", "1e3Mi", "Gi", "1K"] {
            assert_eq!(amount(text), None, "{text}");
        }
    }
}
