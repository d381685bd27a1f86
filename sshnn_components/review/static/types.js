// The JSON that the page exchanges with its data sources. Indices count from 0 in a scan's (T, Z, H, W) view.

/**
 * @typedef {"accepted" | "rejected" | null} Verdict
 * @typedef {{scanId: string, frameIndex: number}} FrameReference
 * @typedef {FrameReference & {label: string}} KeyFrame `label` is "ED", "ES" or "".
 * @typedef {FrameReference & {axis: number, sliceIndex: number}} PlaneLocation `axis` 0, 1 and 2 are Z, H and W.
 * @typedef {FrameReference & {sliceIndex: number | null}} SliceLocation `sliceIndex` is null for a whole frame.
 * @typedef {[number, number][]} BeatIndices The ED and ES frame index of each beat.
 */

/**
 * @typedef {object} WorklistEntry
 * @property {string} id
 * @property {string} name
 * @property {Verdict} verdict
 * @property {string} note
 * @property {number | null} uncertainty The mask's and the EFs' combined. null for a corrected case.
 * @property {number} warningCount
 * @property {boolean} isCorrected
 * @property {number | null} efPercent
 * @property {string} [revision] Server only.
 */

/**
 * @typedef {object} CaseDetail
 * @property {string} id
 * @property {string} name
 * @property {Verdict} verdict
 * @property {string} note
 * @property {Structure[]} structures Class index 1 is the first.
 * @property {Flag[]} flags
 * @property {EfUncertainty[]} efUncertainties
 * @property {{label: string, text: string, isPrimary: boolean}[]} measurements
 * @property {Segment[]} segments
 * @property {Acquisition[]} acquisitions
 * @property {string[]} usedSeries
 * @property {string[]} skippedSeries
 * @property {string} [revision] Server only. It changes with the masks, beats, verdict and note.
 * @property {Record<string, ScanState>} [scans] Server only, by scan ID.
 */

/**
 * @typedef {{name: string, role: string | null, color: string}} Structure
 * @typedef {{segment: number, name: string, ed_thickness_mm: number | null, thickening_percent: number | null}} Segment
 * @typedef {{frames: KeyFrame[], efPercent: number | null}} Beat Without ED and ES, each scan's first frame.
 */

/**
 * @typedef {object} Flag
 * @property {string} code
 * @property {string} message
 * @property {string} parameterText The parameters that `message` does not contain.
 * @property {boolean} isWarning
 * @property {SliceLocation | null} location
 */

/**
 * @typedef {object} EfUncertainty
 * @property {string} ventricle
 * @property {number} points
 * @property {FrameReference & {sliceIndex: number}} location The slice that contributes most.
 */

/**
 * @typedef {object} Acquisition A stack, a volume or an echo view. Its phases may be separate scans.
 * @property {string | null} view
 * @property {string[]} scanIds
 * @property {Beat[]} beats At least one.
 * @property {boolean | null} isBaseFirst null unless it is a short-axis stack.
 * @property {Curve | null} curve
 */

/**
 * @typedef {object} Curve
 * @property {string} scanId
 * @property {number | null} frameMs
 * @property {"ml" | "%"} unit
 * @property {{name: string, color: string, values: number[]}[]} lines
 * @property {BeatIndices} beats
 */

/**
 * @typedef {object} ScanState
 * @property {string} imageRevision It changes when the scan's file is replaced.
 * @property {[number, number][]} editedSlices The frame and slice indices that differ from the model's mask.
 * @property {BeatIndices | null} manualBeats null while ED and ES are determined automatically.
 */

/**
 * @typedef {object} ScanGeometry
 * @property {number[]} shape (Z, H, W) of a frame.
 * @property {number[]} spacing (Z, H, W) in mm.
 * @property {number[]} frameIndices The available frames, ascending.
 * @property {number[]} sliceNumbers For each slice index, its number in the file, from 1.
 * @property {number[][]} heartBox The start and stop on each axis of the region to display at first.
 * @property {number[]} window The byte values that are black and white at first.
 * @property {boolean} isVolume Whether it is displayed in three planes.
 * @property {boolean} isUpsideDown Whether row 0 is displayed at the bottom.
 * @property {number[]} [sliceMap] For a resampled volume, the slice that displays each of the scan's own.
 */

/**
 * @typedef {object} CaseChange The body of `PATCH api/cases/{id}`. An absent field is unchanged.
 * @property {string} revision
 * @property {(FrameReference & {sliceIndex: number, runs: number[]})[]} slices
 *   `runs` alternates a class index and a run length, over the slice's H × W pixels in row-major order.
 * @property {Record<string, BeatIndices | null>} manualBeats By scan ID.
 * @property {Verdict} [verdict]
 * @property {string} [note]
 */

/**
 * @typedef {object} ServerStatus
 * @property {string} worklistRevision
 * @property {{doneCount: number, totalCount: number, errors: string[]}} segmentation
 * @property {FineTuningStatus} fineTuning
 */

/**
 * @typedef {object} FineTuningStatus
 * @property {"idle" | "training" | "segmenting" | "scoring" | "finished" | "cancelled" | "failed"} state
 * @property {number | null} progress Of the current state, from 0 to 1.
 * @property {string} message
 * @property {{label: string, before: string, after: string}[]} comparison
 * @property {boolean} canUndo
 * @property {boolean} canCancel
 */

/**
 * @typedef {object} DataSource What the viewer reads. The server and the offline files each implement it.
 * @property {(caseId: string) => Promise<CaseDetail>} getCase
 * @property {(scanId: string) => Promise<ScanGeometry>} getGeometry
 * @property {(scanId: string, frameIndex: number, layer: Layer) => Promise<Uint8Array>} getLayer (Z, H, W) bytes.
 * @typedef {"image" | "mask" | "model"} Layer
 */

export {};
