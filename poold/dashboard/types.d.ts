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
