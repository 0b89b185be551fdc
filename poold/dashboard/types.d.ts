// The types that all scripts share. The browser never loads this file.

/** What an element can hold. False, null and the empty text stand for nothing. */
type Content = Node | string | number | boolean | null | undefined | readonly Content[];

/** Attributes and handlers. False and null leave one out. */
type Props = Record<string, any>;

/** The element of a selector such as "button.primary". */
type ElementOf<Selector> = Selector extends `${infer Tag}.${string}`
  ? ElementOf<Tag>
  : Selector extends keyof HTMLElementTagNameMap
    ? HTMLElementTagNameMap[Selector]
    : HTMLElement;

/** Why something cannot be done, or nothing if it can. */
type Reason = string | false | null | undefined;

interface Page {
  element: HTMLElement;
  /** Called whenever the pool or a feed has news. */
  update?(): void;
  leave?(): void;
}

// What /admin/pool sends, as far as the page uses it. A test compares these with the classes of the same names.

interface Device {
  index: number;
  name: string;
  kind: string;
  total_bytes: number;
  foreign_bytes: number;
  utilization: number;
}

interface WorkerView {
  worker_id: string;
  worker_url: string;
  status: "ACTIVE" | "DRAINING" | "INACTIVE";
  gpu_info: Device[];
  labels: Record<string, string>;
  last_seen: number | null;
  error: string | null;
  drained_until: number | null;
  lent_gpus: Record<string, number | null>;
}

interface InstanceSummary {
  id: string;
  worker_id: string;
  devices: number[];
  fraction: number;
  activity: string;
  detail: string | null;
  held_bytes: number;
  running: number;
  queued: number;
  replaces: string | null;
  is_outdated: boolean;
  follows: boolean;
  is_spare: boolean;
}

/** The page adds the alias. */
type Instance = InstanceSummary & { model: string };

interface ModelSummary {
  alias: string;
  status: "PENDING" | "STARTING" | "RUNNING" | "ERROR" | "STOPPED";
  error: string | null;
  version: number;
  min_replicas: number;
  always_on: boolean;
  is_remote: boolean;
  is_managed: boolean;
  files: string[];
  has_load_pin: boolean;
  has_canary: boolean;
  awake_bytes: number;
  other_names: string[];
  capabilities: string[];
  instances: Instance[];
}

interface PoolEvent {
  number: number;
  time: number;
  kind: string;
  message: string;
}
