// The entry point of the page that the review server serves.

import { getElement, waitFor } from "./dom.js";
import { EditingControls } from "./editing_controls.js";
import { bindFineTuningControls } from "./fine_tuning_controls.js";
import { HttpSource } from "./http_source.js";
import { showJobStatus } from "./job_status.js";
import { ReviewPage } from "./review_page.js";

const POLL_INTERVAL_MS = 1000;

const source = new HttpSource();
const page = new ReviewPage(source);
const editing = new EditingControls(page, source);
let worklistRevision = "";

async function refreshStatus() {
  const status = await source.getStatus();
  if (status.worklistRevision !== worklistRevision && !editing.hasUnsavedChanges) {
    page.setEntries(await source.getWorklist());
    worklistRevision = status.worklistRevision;
    editing.checkRevision();
  }
  const { doneCount, totalCount } = status.segmentation;
  if (!page.worklist.entries.size) {
    getElement("panes").dataset.placeholder =
      doneCount < totalCount ? "Segmenting the first case…" : "There are no cases yet.";
    getElement("segmentation-errors").toggleAttribute("open", true);
  }
  showJobStatus(status, [...page.worklist.entries.values()]);
}

bindFineTuningControls(source, editing, refreshStatus);

for (;;) {
  const wasConnected = editing.isConnected;
  editing.isConnected = await refreshStatus().then(
    () => true,
    () => false,
  );
  if (editing.isConnected && !wasConnected) {
    getElement("error").hidden ||= getElement("error").textContent === HttpSource.unreachableMessage;
    if (page.loadedCase) page.loadedCase.notifyChange();
    else page.openCase(page.worklist.currentId);
  }
  editing.updateSaveState();
  await waitFor(POLL_INTERVAL_MS);
}
