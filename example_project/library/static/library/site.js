const usage = document.querySelector("#usage");

async function showUsage() {
  const response = await fetch(usage.dataset.from);
  if (response.ok) usage.innerHTML = await response.text();
}

async function showBody(response, pre) {
  pre.textContent = `${response.status} `;
  if (response.headers.get("Content-Type").startsWith("text/html")) {
    pre.textContent += response.statusText;
    return;
  }
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let part; !(part = await reader.read()).done; ) pre.textContent += part.value;
}

// The X- headers tell of the tightest limit. The other two list each limit by its name.
function limitAndRemaining(headers, name) {
  if (!name) return [headers.get("X-RateLimit-Limit"), headers.get("X-RateLimit-Remaining")];
  const field = (header, letter) =>
    headers.get(header)?.match(new RegExp(`"${name}"[^,]*?;${letter}=(\\d+)`))?.[1];
  return [field("RateLimit-Policy", "q") ?? 0, field("RateLimit", "r") ?? 0];
}

// A wait is rounded up, in the largest unit of which it has more than two.
function inWords(seconds) {
  const units = [["day", 86400], ["hour", 3600], ["minute", 60]];
  const [unit, length] = units.find(([, length]) => seconds > 2 * length) ?? ["second", 1];
  return new Intl.RelativeTimeFormat("en").format(Math.ceil(seconds / length), unit);
}

for (const section of document.querySelectorAll("[data-url]")) {
  const [button, output, pre] = section.querySelectorAll("button, output, pre");
  const meter = section.querySelector("meter");
  let timer;

  function countDown(seconds) {
    section.classList.toggle("refused", seconds > 0);
    output.value = seconds > 0 ? `Refused. Try again ${inWords(seconds)}.` : "Ready again.";
    if (seconds > 0) timer = setTimeout(countDown, 1000, seconds - 1);
  }

  button.addEventListener("click", async () => {
    const response = await fetch(section.dataset.url);
    clearTimeout(timer);
    section.classList.remove("refused");
    output.value = "";
    if (meter) {
      [meter.max, meter.value] = limitAndRemaining(response.headers, section.dataset.limit);
      meter.hidden = false;
      output.value = `${meter.value} of ${meter.max} left.`;
    }
    if (response.headers.has("Retry-After")) countDown(Number(response.headers.get("Retry-After")));

    await showBody(response, pre);
    await showUsage();
  });
}
