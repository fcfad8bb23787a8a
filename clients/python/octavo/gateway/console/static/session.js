// Who the user is, and what to offer them. The gateway checks every call whatever is offered.

import { call } from "./api.js";

export class Session {
  static async open() {
    return new Session(await call("v1/whoami"));
  }

  constructor({ tenant, key_id, rights, limits }) {
    this.tenant = tenant;
    this.keyId = key_id;
    this.limits = limits;
    this.isAdmin = rights.includes("admin");
    this.mayMonitor = rights.includes("monitor");
    // Without keys, a request that a proxy has given a tenant gets only that tenant's usage.
    this.seesAllUsage = this.mayMonitor && Boolean(key_id || !tenant);
    this.mayUpload = rights.includes("manage_adapters");
  }

  get role() {
    if (this.isAdmin) return "Administrator";
    if (this.mayUpload) return "Manages its adapters";
    return this.mayMonitor ? "Monitor" : "User";
  }

  /** Whether the adapter is this user's to change, which also shows its requests and authors. */
  manages(adapter) {
    return this.isAdmin || (this.mayUpload && adapter.managing_tenant === this.tenant);
  }

  /** Says what it would take to change adapters, or is empty if the user can. */
  get whyReadOnly() {
    if (this.mayUpload) return "";
    if (this.keyId) {
      return (
        "This key can use adapters but not change them. " +
        "That takes one of the adapter_keys or admin_keys."
      );
    }
    return (
      "Adapters are read-only here. A gateway without API keys takes changes only on loopback, " +
      "from no proxy or named tenant. Start it with --api-keys, " +
      "or with --keyless-adapter-changes on a trusted network."
    );
  }
}
