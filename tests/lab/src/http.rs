use std::process::Command;

/// A TCP address of its own on loopback, which no server's random port can take.
pub struct Http(pub String);

impl Default for Http {
    fn default() -> Self {
        let [b, c, d] = [(); 3].map(|()| rand::random_range(1..255u8));
        Self(format!("127.{b}.{c}.{d}:9420"))
    }
}

impl Http {
    /// The status, which is 0 if nothing answers, and the body. `options` are curl's.
    pub fn request(&self, path: &str, options: &[&str]) -> (u16, String) {
        let mut curl = Command::new("curl");
        curl.args(["--silent", "--noproxy", "*", "--max-time", "20", "--write-out", "\n%{http_code}"]).args(options);
        let output = curl.arg(format!("http://{}{path}", self.0)).output().unwrap();
        let (body, status) = std::str::from_utf8(&output.stdout).unwrap().rsplit_once('\n').unwrap();
        (status.parse().unwrap(), body.into())
    }

    pub fn status(&self, path: &str) -> u16 {
        self.request(path, &[]).0
    }

    pub fn scrape(&self) -> Scrape {
        Scrape(self.request("/metrics", &[]).1)
    }
}

pub struct Scrape(pub String);

impl Scrape {
    /// The value of a series, which is named without the prefix `syncline_`.
    pub fn of(&self, series: &str) -> Option<f64> {
        self.0.lines().find_map(|line| line.strip_prefix(&format!("syncline_{series} "))?.parse().ok())
    }
}
