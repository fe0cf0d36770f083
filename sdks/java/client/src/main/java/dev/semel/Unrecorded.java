package dev.semel;

/**
 * What a client has yet to tell Semel.
 *
 * @param results attempts that have ended, and wait for Semel to store that
 * @param withdrawals claims whose work never began, and that wait to be taken back
 * @param bytes what both hold, 64 MiB at most
 * @param dropped results that were lost because they did not fit
 * @param abandoned results that were lost because the client was closed
 */
public record Unrecorded(int results, int withdrawals, long bytes, int dropped, int abandoned) {}
