for (const section of document.querySelectorAll("[data-url]")) {
  const [button, meter, output, pre] = section.querySelectorAll("button, meter, output, pre");
  let timer;

  function countDown(seconds) {
    section.classList.toggle("refused", seconds > 0);
    output.value = seconds > 0 ? `Refused. Try again in ${seconds} s.` : "Ready again.";
    if (seconds > 0) timer = setTimeout(countDown, 1000, seconds - 1);
  }

  button.addEventListener("click", async () => {
    const response = await fetch(section.dataset.url);
    clearTimeout(timer);
    meter.max = Number(response.headers.get("X-RateLimit-Limit"));
    meter.value = Number(response.headers.get("X-RateLimit-Remaining"));
    if (response.headers.has("Retry-After")) {
      countDown(Number(response.headers.get("Retry-After")));
    } else {
      section.classList.remove("refused");
      output.value = `${meter.value} of ${meter.max} left.`;
    }
    pre.textContent = `${response.status} ${await response.text()}`;
  });
}
