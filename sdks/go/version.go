package semel

// Version is the release of Semel that this client belongs to.
const Version = "0.3.0"
