/** A failure that its message explains. `request` blames the request, `bundle` the files. */
export class ModelbayError extends Error {
  override name = "ModelbayError";

  constructor(
    readonly kind: "request" | "bundle" | "device",
    message: string,
  ) {
    super(message);
  }
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}
