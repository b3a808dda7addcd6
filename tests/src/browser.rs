//! Drives headless Chromium by WebDriver, with a real pointer and real keys.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::Need;
use crate::machine;
use crate::process::{Process, wait_until};

pub const BROWSER: Need = Need::Tool("chromedriver");

// WebDriver's codes for keys.
pub const ENTER: &str = "\u{e007}";
pub const ESCAPE: &str = "\u{e00c}";
pub const END: &str = "\u{e010}";
pub const UP: &str = "\u{e013}";
pub const RIGHT: &str = "\u{e014}";
pub const DOWN: &str = "\u{e015}";

const FLAGS: [&str; 9] = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--window-size=1280,800",
];

/// Notes the labels that were last painted on a canvas, each with the box under it. A painting begins by scaling.
const WATCH_CANVAS: &str = "{
    const pen = CanvasRenderingContext2D.prototype;
    const watch = (name, note) => {
        const original = pen[name];
        pen[name] = function (...given) { note(this, ...given); original.apply(this, given); };
    };
    let box;
    window.painted = [];
    watch('scale', () => (window.painted = []));
    watch('fillRect', ({ canvas, fillStyle }, x, y, width, height) => {
        const { left, top } = canvas.getBoundingClientRect();
        box = { x: left + x + width / 2, y: top + y + height / 2, share: width / canvas.clientWidth, fill: fillStyle };
    });
    watch('fillText', (_, text) => window.painted.push({ text, ...box }));
}";

pub struct Browser {
    client: ureq::Agent,
    session: String,
    _driver: Process,
    dir: TempDir,
}

/// A labelled box of a flame graph.
#[derive(Clone, Debug)]
pub struct Painted {
    pub text: String,
    /// Of the canvas's width.
    pub share: f64,
    pub fill: String,
    middle: [i64; 2],
}

impl Browser {
    pub fn start() -> Result<Self> {
        let dir = TempDir::new()?;
        let mut driver = Process::spawn(Command::new("chromedriver").arg("--port=0").env("TMPDIR", dir.path()))?;
        driver.wait_for("successfully on port")?;
        let port = wait_until("the driver's port", || {
            let said = driver.stdout()?;
            Ok(said.split_once("successfully on port ").and_then(|(_, rest)| Some(rest.split_once('.')?.0.to_owned())))
        })?;
        let client = ureq::Agent::config_builder().proxy(None).http_status_as_error(false).build().into();
        let mut browser = Self { client, session: format!("http://127.0.0.1:{port}/session"), _driver: driver, dir };
        // Chromium does not start as root with its sandbox.
        let flags: Vec<_> = FLAGS.into_iter().chain(machine::is_privileged().then_some("--no-sandbox")).collect();
        let options = json!({"args": flags, "prefs": {"download.default_directory": browser.downloads()}});
        let wanted = json!({"goog:chromeOptions": options, "goog:loggingPrefs": {"browser": "SEVERE"}});
        let created = browser.post("", json!({"capabilities": {"alwaysMatch": wanted}}))?;
        browser.session += &format!("/{}", created["sessionId"].as_str().context("no session")?);
        let watch = json!({"cmd": "Page.addScriptToEvaluateOnNewDocument", "params": {"source": WATCH_CANVAS}});
        browser.post("/goog/cdp/execute", watch)?;
        Ok(browser)
    }

    fn post(&self, path: &str, body: Value) -> Result<Value> {
        let request = self.client.post(format!("{}{path}", self.session)).content_type("application/json");
        let mut response = request.send(body.to_string())?;
        let mut answer: Value = serde_json::from_str(&response.body_mut().read_to_string()?)?;
        ensure!(response.status().is_success(), "{path} with {body}: {}", answer["value"]["message"]);
        Ok(answer["value"].take())
    }

    pub fn downloads(&self) -> PathBuf {
        self.dir.path().join("downloads")
    }

    pub fn open(&self, url: &str) -> Result<()> {
        self.post("/url", json!({"url": url})).map(drop)
    }

    pub fn open_file(&self, path: &Path) -> Result<()> {
        self.open(&format!("file://{}", path.display()))
    }

    /// The value of a JavaScript expression, once the page has been painted.
    pub fn evaluate(&self, expression: &str) -> Result<Value> {
        let script = format!("return new Promise(requestAnimationFrame).then(() => {expression})");
        self.post("/execute/sync", json!({"script": script, "args": []}))
    }

    /// What a reader sees of an element: nothing if it is hidden.
    pub fn text(&self, selector: &str) -> Result<String> {
        let found = format!("document.querySelector({})", json!(selector));
        let text = self.evaluate(&format!("{found}?.checkVisibility() ? {found}.innerText : ''"))?;
        Ok(text.as_str().context("no text")?.into())
    }

    pub fn ensure_text(&self, selector: &str, parts: &[&str]) -> Result<()> {
        let text = self.text(selector)?;
        ensure!(parts.iter().all(|part| text.contains(part)), "{selector} reads {text:?}, and should hold {parts:?}");
        Ok(())
    }

    pub fn click(&self, selector: &str) -> Result<()> {
        let found = self.post("/element", json!({"using": "css selector", "value": selector}))?;
        let id = found.as_object().and_then(|found| found.values().next()?.as_str()).context("no element")?;
        self.post(&format!("/element/{id}/click"), json!({})).map(drop)
    }

    pub fn press(&self, keys: &str) -> Result<()> {
        let strokes = keys.chars().flat_map(|key| ["keyDown", "keyUp"].map(|kind| json!({"type": kind, "value": key})));
        let keyboard = json!({"type": "key", "id": "keyboard", "actions": strokes.collect::<Value>()});
        self.post("/actions", json!({"actions": [keyboard]})).map(drop)
    }

    pub fn frames(&self) -> Result<Vec<Painted>> {
        let painted = |each: &Value| {
            Some(Painted {
                text: each["text"].as_str()?.into(),
                share: each["share"].as_f64()?,
                fill: each["fill"].as_str()?.into(),
                middle: [each["x"].as_f64()? as i64, each["y"].as_f64()? as i64],
            })
        };
        let all = self.evaluate("window.painted")?;
        all.as_array().and_then(|all| all.iter().map(painted).collect()).with_context(|| format!("painted: {all}"))
    }

    /// The first frame in sight that has this label.
    pub fn frame(&self, label: &str) -> Result<Painted> {
        let frames = self.frames()?;
        let found = frames.iter().find(|frame| frame.text == label).cloned();
        found.with_context(|| format!("no {label:?} among {:?}", frames.iter().map(|at| &at.text).collect::<Vec<_>>()))
    }

    pub fn hover(&self, label: &str) -> Result<()> {
        self.point(label, &[])
    }

    pub fn click_frame(&self, label: &str) -> Result<()> {
        self.point(label, &["pointerDown", "pointerUp"])
    }

    fn point(&self, label: &str, then: &[&str]) -> Result<()> {
        let [x, y] = self.frame(label)?.middle;
        let arrive = json!({"type": "pointerMove", "x": x, "y": y, "duration": 0});
        let steps: Value =
            [arrive].into_iter().chain(then.iter().map(|kind| json!({"type": kind, "button": 0}))).collect();
        self.post("/actions", json!({"actions": [{"type": "pointer", "id": "mouse", "actions": steps}]})).map(drop)
    }

    /// Exceptions, breaches of a page's policy and failed loads, since the last call.
    pub fn errors(&self) -> Result<Vec<String>> {
        let log = self.post("/se/log", json!({"type": "browser"}))?;
        Ok(log.as_array().context("no log")?.iter().map(|entry| entry["message"].to_string()).collect())
    }

    pub fn ensure_no_errors(&self) -> Result<()> {
        let errors = self.errors()?;
        ensure!(errors.is_empty(), "the browser logged {errors:#?}");
        Ok(())
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = self.client.delete(&self.session).call();
    }
}
