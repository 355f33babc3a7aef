//! The names of the modules in a saved adapter.

use crate::adapter::lookup::bare;
use crate::catalog::Catalog;
use crate::common::error::{Result, ensure, error};
use crate::common::names;
use crate::dialect::Dialect;
use crate::family::module_names;

/// The name that `tool` has for a module of the base.
pub fn in_memory(catalog: &Catalog, module: &str, tool: Dialect) -> Result<String> {
    catalog.config.fields()?;
    let types = catalog.config.all("model_type");
    let model_type = types.last().and_then(|name| name.as_str()).unwrap_or("unknown");
    ensure!(
        module_names::is_known(model_type),
        Unsupported,
        "lorafuse does not know what {tool} calls {module} in a model of the type {model_type}; fuse the adapter instead"
    );
    module_names::in_memory(model_type, module, tool.conventions().framework).ok_or_else(|| {
        error!(
            Unsupported,
            "{module} has no certain counterpart in {tool}'s {model_type}; fuse the adapter instead"
        )
    })
}

/// Two of these modules that show one part of a model under two prefixes, as when one adapter was
/// trained through a class with a head and another through one without.
pub fn disagreement<'a>(modules: impl Iterator<Item = &'a str>) -> Option<[&'a str; 2]> {
    let mut seen = std::collections::HashMap::new();
    for module in modules {
        let prefix = names::split_at_layer(module).map_or(module, |(stack, ..)| stack);
        let (first_prefix, first) =
            *seen.entry(bare(prefix).collect::<Vec<_>>()).or_insert((prefix, module));
        if first_prefix != prefix {
            return Some([first, module]);
        }
    }
    None
}
