//! Addresses, and the choice of the one listener that is served from Kafka's lists of them.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use crate::error::{SettingError, quoted, refuse};
use crate::layers::Layers;
use crate::setting::items;

const PLAINTEXT: &str = "PLAINTEXT";
const ALL_INTERFACES: &str = "0.0.0.0";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    /// An IPv6 address has no brackets here.
    pub host: String,
    pub port: u16,
}

impl Address {
    /// Whether it stands for all interfaces, so that no client can be told to connect to it.
    pub fn is_wildcard(&self) -> bool {
        self.host.parse::<IpAddr>().is_ok_and(|ip| ip.is_unspecified())
    }

    /// The host may come back empty.
    fn parse(text: &str) -> Option<Self> {
        let (host, port) = text.rsplit_once(':')?;
        let is_name = |host: &str| host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
        let host = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
            Some(inner) => {
                let (ip, zone) = inner.split_once('%').unwrap_or((inner, ""));
                (ip.parse::<Ipv6Addr>().is_ok() && is_name(zone)).then_some(inner)?
            }
            None => (host.len() <= 253 && is_name(host)).then_some(host)?,
        };
        Some(Self { host: host.to_owned(), port: port.parse().ok()? })
    }

    fn or_all_interfaces(self) -> Self {
        if self.host.is_empty() { Self { host: ALL_INTERFACES.to_owned(), ..self } } else { self }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(out, "[{host}]:{port}") } else { write!(out, "{host}:{port}") }
    }
}

pub(crate) fn http(text: &str) -> Result<Address, SettingError> {
    match Address::parse(text.strip_prefix("http://").unwrap_or(text)) {
        Some(address) => Ok(address.or_all_interfaces()),
        None => refuse!("http.listener must be HOST:PORT, with an IPv6 host in brackets, not {}", quoted(text)),
    }
}

struct Listener {
    name: String,
    address: Address,
}

/// The address to listen on, and the one to advertise.
pub(crate) fn choose(layers: &Layers) -> Result<(Address, Option<Address>), SettingError> {
    let listeners = for_clients(layers, "listeners")?;
    for listener in &listeners {
        require_plaintext(layers, "listeners", listener)?;
    }
    let listener = match listeners.as_slice() {
        [only] => only,
        [] => refuse!("listeners has no listener for clients; add one such as PLAINTEXT://127.0.0.1:9092"),
        many => refuse!("listeners has {} listeners for clients, but only one is served; keep one", many.len()),
    };
    let bound = listener.address.clone().or_all_interfaces();
    let advertised = advertised(layers, &listener.name, &bound)?;
    Ok((bound, advertised))
}

fn advertised(layers: &Layers, name: &str, bound: &Address) -> Result<Option<Address>, SettingError> {
    let all = for_clients(layers, "advertised.listeners")?;
    let mut fitting: Vec<_> = all.iter().filter(|listener| listener.name == name).collect();
    if fitting.is_empty() {
        fitting.extend(&all);
    }
    let listener = match fitting.as_slice() {
        [] => return Ok(None),
        [only] => only,
        _ => refuse!("advertised.listeners must have one address for the listener {}; keep one", quoted(name)),
    };
    require_plaintext(layers, "advertised.listeners", listener)?;
    let mut address = listener.address.clone();
    if address.host.is_empty() {
        if address.port == bound.port {
            return Ok(None);
        }
        address.host.clone_from(&bound.host);
    }
    if address.is_wildcard() {
        refuse!("advertised.listeners cannot be {address}; give a host name or address that clients can reach");
    }
    Ok(Some(address))
}

/// A list's listeners, without those of controllers.
fn for_clients(layers: &Layers, setting: &'static str) -> Result<Vec<Listener>, SettingError> {
    let skipped = ["controller.listener.names", "control.plane.listener.name"].map(|name| layers.text(name));
    let is_skipped = |name: &str| {
        let listed = skipped.iter().flatten().flat_map(|list| items(list));
        listed.chain(["CONTROLLER"]).any(|skipped| skipped.eq_ignore_ascii_case(name))
    };
    let mut listeners = Vec::new();
    for item in items(&layers.text(setting).unwrap_or_default()) {
        let (name, address) = item.split_once("://").unwrap_or((PLAINTEXT, item));
        if is_skipped(name) {
            continue;
        }
        let Some(address) = Address::parse(address) else {
            refuse!("{setting} must hold [PROTOCOL://]HOST:PORT, with an IPv6 host in brackets, not {}", quoted(item));
        };
        listeners.push(Listener { name: name.to_ascii_uppercase(), address });
    }
    Ok(listeners)
}

fn require_plaintext(layers: &Layers, setting: &str, listener: &Listener) -> Result<(), SettingError> {
    let mut protocol = listener.name.clone();
    for pair in items(&layers.text("listener.security.protocol.map").unwrap_or_default()) {
        let Some((name, mapped)) = pair.split_once(':') else {
            refuse!("listener.security.protocol.map must hold NAME:PROTOCOL pairs, not {}", quoted(pair));
        };
        if name.trim().eq_ignore_ascii_case(&listener.name) {
            protocol = mapped.trim().to_ascii_uppercase();
        }
    }
    let name = quoted(&listener.name);
    match protocol.as_str() {
        PLAINTEXT => Ok(()),
        "SSL" | "SASL_SSL" | "SASL_PLAINTEXT" => refuse!(
            "{setting} asks for {protocol} on {name}, but only one PLAINTEXT listener is served, with no encryption \
             or authentication; remove it, or make it PLAINTEXT on a network that you trust"
        ),
        _ => refuse!(
            "{setting} names {name}, whose protocol is unknown; write PLAINTEXT://, or map the name to PLAINTEXT in \
             listener.security.protocol.map"
        ),
    }
}
