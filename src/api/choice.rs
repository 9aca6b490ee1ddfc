//! Enums of the spec, which also accept their all-lower-case spellings.

/// Declares an enum whose variants are written as named here, or in lower case.
macro_rules! choice {
    ($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident),+ $(,)? }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$variant_doc])* $variant),+
        }

        impl $name {
            const NAMES: &[&str] = &[$(stringify!($variant)),+];
            /// Every variant.
            pub const ALL: &[Self] = &[$(Self::$variant),+];
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                std::fmt::Debug::fmt(self, formatter)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let given = String::deserialize(deserializer)?;
                let spelt = |name: &str| given == name || given == name.to_lowercase();
                $(if spelt(stringify!($variant)) {
                    return Ok(Self::$variant);
                })+
                Err(serde::de::Error::unknown_variant(&given, Self::NAMES))
            }
        }

        impl schemars::JsonSchema for $name {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                let names = Self::NAMES.iter().map(|name| name.to_string());
                let spellings: Vec<_> = names.clone().chain(names.map(|name| name.to_lowercase())).collect();
                schemars::json_schema!({"type": "string", "enum": spellings})
            }
        }
    };
}

pub(super) use choice;
