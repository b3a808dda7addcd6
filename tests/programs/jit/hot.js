// Spends its time in `hot`, which `outer` calls through native code.
const fs = require("fs");
const vm = require("vm");

function hot(rounds) {
  let sum = 0;
  for (let n = 0; n < rounds; n++) sum = (sum * 31 + n) | 0;
  return sum;
}

function caller(rounds) {
  return hot(rounds) + 1;
}

function outer(rounds) {
  globalThis.work = () => caller(rounds);
  return script.runInThisContext();
}

const script = new vm.Script("work()");
for (let n = 0; n < 3000; n++) outer(2000);
const wait = (word) => "PACE_GATED" in process.env && fs.writeSync(1, word) && fs.readSync(0, Buffer.alloc(1));
wait("ready\n");
const start = process.cpuUsage();
while (process.cpuUsage(start).user < 1000 * process.env.PACE_MS) outer(2e7);
wait("done\n");
