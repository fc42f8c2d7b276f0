//! Requests to the Hub. Redirects are followed here, because a file's description is in the redirect itself.

use std::sync::Arc;
use std::time::Duration;

use crate::{Error, Result};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::http::{HeaderValue, Method, Request, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Proxy};

use super::retry::Failure;
use crate::source::Hub;
use crate::source::repository::RepositoryId;

pub(super) type Response = ureq::http::Response<ureq::Body>;

const MAX_REDIRECTS: usize = 10;
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

pub(super) fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

pub(super) struct Client {
    hub: Hub,
    endpoint: Uri,
    authorization: Option<HeaderValue>,
}

impl Client {
    pub fn new(hub: &Hub) -> Result<Self> {
        if let Some(timeout) = &hub.invalid_timeout {
            return Err(Error::input(format!(
                "HF_HUB_DOWNLOAD_TIMEOUT is {timeout:?}, and must be a number of seconds"
            )));
        }
        let endpoint = web_address(&hub.endpoint).ok_or_else(|| {
            Error::input("HF_ENDPOINT is invalid").advise("Give an address such as https://huggingface.co")
        })?;
        let bearer = |token: String| HeaderValue::from_str(&format!("Bearer {token}"));
        let authorization = hub.token().map(bearer).transpose().map_err(|_| {
            Error::input("the Hub's token has characters that no token has").advise("Check HF_TOKEN, or log in again")
        })?;
        Ok(Self { hub: hub.clone(), endpoint, authorization })
    }

    /// The address of a file. The Hub serves every file there over plain HTTP, also those that it keeps in Xet.
    pub fn address(&self, id: &RepositoryId, revision: &str, name: &str) -> String {
        let encode = |part| utf8_percent_encode(part, RESERVED).to_string();
        let name: Vec<String> = name.split('/').map(encode).collect();
        let endpoint = self.hub.endpoint.trim_end_matches('/');
        format!("{endpoint}/{}/{}/resolve/{}/{}", id.owner, id.name, encode(revision), name.join("/"))
    }

    /// The address of a revision's commit and the names of its files.
    pub fn listing_address(&self, id: &RepositoryId, revision: &str) -> String {
        let (endpoint, revision) = (self.hub.endpoint.trim_end_matches('/'), utf8_percent_encode(revision, RESERVED));
        format!("{endpoint}/api/models/{}/{}/revision/{revision}", id.owner, id.name)
    }

    /// Follows redirects only until one describes the file. Each may take `limit`.
    pub fn head(&self, address: &str, limit: Duration) -> Result<Response, Failure> {
        let describes = |response: &Response| {
            let has = |name| response.headers().contains_key(name);
            has("x-repo-commit") && (has("x-linked-etag") || has("etag"))
        };
        follow(address, |uri| self.send(Method::HEAD, uri, 0, Some(limit)), describes)
    }

    /// Asks for the bytes from `offset` on.
    pub fn get(&self, address: &str, offset: u64) -> Result<Response, Failure> {
        follow(address, |uri| self.send(Method::GET, uri, offset, None), |_| false)
    }

    fn send(&self, method: Method, uri: &Uri, offset: u64, limit: Option<Duration>) -> Result<Response, Failure> {
        let mut request = Request::builder().method(method).uri(uri).header("accept-encoding", "identity");
        if offset > 0 {
            request = request.header("range", format!("bytes={offset}-"));
        }
        let is_the_hub = uri.scheme() == self.endpoint.scheme() && uri.authority() == self.endpoint.authority();
        if let Some(authorization) = self.authorization.as_ref().filter(|_| is_the_hub) {
            request = request.header("authorization", authorization);
        }
        let request = request.body(()).map_err(Failure::lasting)?;
        let response = self.agent(uri, limit)?.run(request);
        response.map_err(|cause| Failure::of_transport(cause, limit.unwrap_or(self.hub.patience)))
    }

    fn agent(&self, uri: &Uri, limit: Option<Duration>) -> Result<Agent, Failure> {
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds far faster than aws-lc")]
        let provider = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(provider));
        let stall = Some(self.hub.patience);
        let config = Agent::config_builder()
            .user_agent(concat!("sconce/", env!("CARGO_PKG_VERSION")))
            .tls_config(tls.build())
            .proxy(self.proxy(uri)?)
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_global(limit)
            .timeout_resolve(stall)
            .timeout_connect(stall)
            .timeout_recv_response(stall)
            .timeout_per_read(stall)
            .timeout_per_write(stall);
        Ok(config.build().new_agent())
    }

    /// ureq's own choice ignores the scheme, and the subdomains of a name in `NO_PROXY`. curl and Python heed both.
    fn proxy(&self, uri: &Uri) -> Result<Option<Proxy>, Failure> {
        let proxies = &self.hub.proxies;
        let host = uri.host().unwrap_or_default().trim_matches(['[', ']']).to_ascii_lowercase();
        let is_exempt = |entry: &str| {
            let domain = entry.trim().trim_start_matches(['*', '.']).to_ascii_lowercase();
            entry.trim() == "*" || host == domain || host.ends_with(&format!(".{domain}"))
        };
        if proxies.exempt.as_ref().is_some_and(|list| list.split(',').any(is_exempt)) {
            return Ok(None);
        }
        let address = if uri.scheme_str() == Some("https") { &proxies.https } else { &proxies.http };
        let invalid =
            |_| Failure::Final(Error::input("the address in HTTPS_PROXY, HTTP_PROXY or ALL_PROXY is invalid"));
        address.as_deref().map(Proxy::new).transpose().map_err(invalid)
    }
}

fn follow(
    address: &str,
    send: impl Fn(&Uri) -> Result<Response, Failure>,
    is_enough: impl Fn(&Response) -> bool,
) -> Result<Response, Failure> {
    let mut address = address.to_owned();
    for _ in 0..=MAX_REDIRECTS {
        let uri = web_address(&address).ok_or_else(|| Failure::lasting("the Hub redirects to an invalid address"))?;
        let response = send(&uri)?;
        match header(&response, "location") {
            Some(location) if response.status().is_redirection() && !is_enough(&response) => {
                address = join(&uri, location);
            }
            _ => return Ok(response),
        }
    }
    Err(Failure::lasting(format!("the Hub redirects more than {MAX_REDIRECTS} times")))
}

fn web_address(text: &str) -> Option<Uri> {
    let uri: Uri = text.parse().ok()?;
    matches!(uri.scheme_str(), Some("http" | "https")).then_some(uri)
}

fn join(base: &Uri, location: &str) -> String {
    let scheme = base.scheme_str().unwrap_or_default();
    let authority = base.authority().map_or("", |authority| authority.as_str());
    let first_part = location.split(['/', '?']).next().unwrap_or_default();
    if first_part.contains(':') {
        location.to_owned()
    } else if location.starts_with("//") {
        format!("{scheme}:{location}")
    } else if location.starts_with('/') {
        format!("{scheme}://{authority}{location}")
    } else {
        let (folder, _) = base.path().rsplit_once('/').unwrap_or_default();
        format!("{scheme}://{authority}{folder}/{location}")
    }
}
